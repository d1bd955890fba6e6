"""Plans an engine for a device that is not there: compiles its real programs, and counts what they cost."""
