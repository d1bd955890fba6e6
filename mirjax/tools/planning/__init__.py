"""`mirjax doctor --target`: compiles an engine's steps for a device that is not there, and estimates their cost."""
