"""An IPython shell in this process, so that cells share its imports and its compiled programs."""

import contextlib
import json
import sys
from pathlib import Path

from IPython.core.displayhook import DisplayHook
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted((ROOT / "experiments/notebooks").glob("*.ipynb"))


class _Hook(DisplayHook):
    def write_output_prompt(self):
        pass

    def write_format_data(self, format_dict, md_dict=None):
        self.shell.shown.append(format_dict)


@contextlib.contextmanager
def session(folder):
    """Its `shown` has every form of each cell's result, and a display that raises fails its cell."""
    config, main = Config({"HistoryManager": {"enabled": False}}), sys.modules["__main__"]
    shell = InteractiveShell.instance(config=config, displayhook_class=_Hook, ipython_dir=str(folder))
    shell.shown, shell.errors = [], []
    shell.showtraceback = lambda *_, **__: shell.errors.append(sys.exception())
    try:
        yield shell
    finally:
        shell.reset()
        shell.cleanup()
        InteractiveShell.clear_instance()
        sys.modules["__main__"] = main


def run_cell(shell, source):
    result = shell.run_cell(source, store_history=True)
    if shell.errors:
        raise shell.errors.pop()
    result.raise_error()


def code_cells(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return {cell["id"]: "".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"}
