"""Runs transformers as the engines' reference and baseline, in a child process that has the device to itself."""

import importlib.util
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mirjax.tools.bench import processes
from mirjax.tools.bench.engine import EngineRun, prompts_for
from mirjax.tools.bench.report import Report, Row
from mirjax.tools.bench.trial import LONGEST_SAMPLING_S, Outcome

_NAME, _VARIABLE = "transformers", "TORCH_PYTHON"
_SCRIPT = Path(__file__).with_name("transformers_script.py")
_TORCH_DEVICES = {"cpu": "cpu", "gpu": "cuda"}
_NO_DOWNLOADS = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "USE_HUB_KERNELS": "0"}


def compare(runs: Sequence[EngineRun], platform: str, samples: int, seconds: float, report: Report) -> list[EngineRun]:
    """Verifies and times the runs in transformers, for at most `seconds`. Returns those that it did not verify."""
    peer = _Peer(runs, report, time.monotonic() + seconds)
    if platform not in _TORCH_DEVICES:
        report.note(f"\nNo transformers: torch does not run on a {platform.upper()}.")
    elif not os.environ.get(_VARIABLE) and importlib.util.find_spec("torch") is None:
        report.note(f"\nNo transformers: torch is not installed, and {_VARIABLE} names no Python that has it.")
    else:
        task = {"device": _TORCH_DEVICES[platform], "samples": samples, "sampling_s": LONGEST_SAMPLING_S / 2}
        command = os.environ.get(_VARIABLE) or sys.executable, str(_SCRIPT)
        try:
            processes.run_child(command, _NO_DOWNLOADS, task | {"runs": list(map(_plain, runs))}, peer, report.log)
        except TimeoutError:
            report.note(f"\ntransformers was stopped after {max(seconds, 0):.0f} s.")
        except processes.ChildError as error:
            report.note(f"\ntransformers failed: {error}", see_log=True)
    return [run for number, run in enumerate(runs) if number not in peer.verified]


class _Peer:
    """Turns the script's messages into rows."""

    def __init__(self, runs: Sequence[EngineRun], report: Report, deadline: float) -> None:
        self._runs, self._report, self.deadline = runs, report, deadline
        self.verified: set[int] = set()

    def receive(self, message: Any) -> None:
        if message[0] == "version":
            self._report.note(f"\nThe engines against {message[1]}, with the same weights, and MXFP4 unpacked.")
            return
        number, work, result, problem = message
        run = self._runs[number]
        ours = None if work is None else list(run.rows.values())[work]
        if problem is not None:
            self._report.add(Row(run.check if ours is None else ours.work, _NAME, Outcome(problem=problem), ours=False))
        elif ours is None:
            self._report.add(Row(run.check, _NAME, run.compare(result)))
            self.verified.add(number)
        else:
            outcome = Outcome(tuple(result))
            ratio = f"mirjax is {outcome.median / ours.outcome.median:.2f}x as fast"
            self._report.add(Row(ours.work, _NAME, outcome, ours.cost, ours=False, remark=ratio))


def _plain(run: EngineRun) -> dict[str, Any]:
    """The run in Python's built-in types, since the script may have another version of NumPy."""
    vocab_size = run.case.fields["vocab_size"]
    return {
        "fields": run.case.fields,
        "dtype": run.dtype,
        "cycles": [(cycle.dtype.name, cycle.tobytes()) for cycle in run.weights.cycles],
        "tensors": run.weights.tensors,
        "answers": [(answer.tokens, len(answer.logprobs)) for answer in run.answers],
        "works": [(prompts_for(spans, vocab_size), run.passes if spans.phase == "decode" else 0) for spans in run.rows],
    }
