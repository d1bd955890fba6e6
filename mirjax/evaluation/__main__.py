"""The harness's own command line. It loads no plug-ins, so only in this way does it know `--model mirjax`."""

from lm_eval.__main__ import cli_evaluate

if __name__ == "__main__":
    cli_evaluate()
