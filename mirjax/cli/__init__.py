"""The `mirjax` command. Each module with a `define` and a `run` is one subcommand."""
