"""A matmul, a grouped matmul and paged attention in C++, for CPUs. XLA is the fallback where they cannot be built."""
