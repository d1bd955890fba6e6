"""A matmul, a grouped matmul and paged attention in C++, for CPUs. XLA serves wherever they cannot be built."""
