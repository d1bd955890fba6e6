"""The mutable shell around the pure scheduler and the pure step: the core, its locks, the loop and handles."""
