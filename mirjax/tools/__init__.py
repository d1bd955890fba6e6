"""Tools that are built on `LLM`: batch files, benchmarks, sweeps and memory planning."""
