"""Runs the harness's command line with `--model mirjax` registered, since the harness loads no plug-ins itself."""

from lm_eval.__main__ import cli_evaluate

if __name__ == "__main__":
    cli_evaluate()
