"""OpenVINO GenAI, in a process that sleeps between calls. Its converter needs an older transformers than mirjax."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from timing import usable_cores

from mirjax_kernels.files import cache_home
from peers.contest import Tokens, converted_name

_FORMATS = {"float32": "fp32", "int8": "int8"}
_BLOCK_TOKENS = 32


class OpenVinoPeer:
    """`ContinuousBatchingPipeline` with no prefix cache, and room for `slots` requests of `length` tokens.

    Args:
        weights: `float32` also computes and keeps K/V in float32. `int8` leaves both to OpenVINO, which keeps K/V in
            8 bits, and computes in bfloat16 on a processor that has it.
        f32: Makes `int8` compute in float32, with which its matmuls round their inputs to 8 bits.
    """

    def __init__(
        self,
        model: str,
        weights: str,
        folder: Path,
        slots: int,
        length: int,
        *,
        step_tokens: int = 256,
        f32: bool = False,
    ) -> None:
        self.name = f"OpenVINO {weights}, by {step_tokens}" + (", f32" if f32 else "")
        properties: dict[str, Any] = {"INFERENCE_NUM_THREADS": usable_cores()}
        if f32 or weights == "float32":
            properties["INFERENCE_PRECISION_HINT"] = "f32"
        if weights == "float32":
            properties["KV_CACHE_PRECISION"] = "f32"
        scheduler = {
            "max_num_seqs": slots,
            "max_num_batched_tokens": step_tokens,
            "num_kv_blocks": slots * (length // _BLOCK_TOKENS + 2),
            "enable_prefix_caching": False,
        }
        path = converted(model, weights, folder)
        # With -P, the modules beside the worker cannot hide the library's own.
        command = [_program("python"), "-P", Path(__file__).with_name("openvino_worker.py")]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.version = self._call({"path": str(path), "scheduler": scheduler, "properties": properties})

    def generate(self, prompts: list[Tokens], lengths: list[int]) -> list[Tokens]:
        return self._call(["generate", prompts, lengths])

    def score(self, tokens: Tokens) -> list[float]:
        """The log-probability of each token but the first."""
        return self._call(["score", tokens])

    def clear(self) -> None:
        """It keeps nothing between calls."""

    def close(self) -> None:
        self._process.communicate()

    def _call(self, message: object) -> Any:
        print(json.dumps(message), file=self._process.stdin, flush=True)
        if not (reply := self._process.stdout.readline()):
            raise RuntimeError(f"OpenVINO's process ended with status {self._process.wait()}; its error is above")
        return json.loads(reply)


def converted(model: str, weights: str, folder: Path) -> Path:
    """The folder of the model in OpenVINO's format, which its own converter writes if it is missing."""
    path = folder.expanduser() / f"{converted_name(model)}-openvino-{weights}"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            partial = Path(scratch, "model")
            options = ["--model", model, "--task", "text-generation-with-past", "--weight-format", _FORMATS[weights]]
            command = [_program("optimum-cli"), "export", "openvino", *options, partial]
            subprocess.run(command, check=True, stdout=sys.stderr)
            partial.replace(path)
    return path


def opt_out_of_telemetry() -> None:
    """OpenVINO's tools report their use to Intel unless this file says 0. A choice that is already there stays."""
    consent = Path.home() / "intel" / "openvino_telemetry"
    if not consent.exists():
        consent.parent.mkdir(exist_ok=True)
        consent.write_text("0")
        print(f"Wrote 0 to {consent}, which turns OpenVINO's telemetry off.", file=sys.stderr)


def _program(name: str) -> Path:
    """A program of OpenVINO's environment. Everything that runs there comes through here, and so after the opt-out."""
    path = Path(os.environ.get("OPENVINO_VENV") or cache_home() / "openvino-venv", "bin", name)
    if not path.exists():
        raise RuntimeError(f"there is no {path}; run `make openvino-venv`, or name an environment in OPENVINO_VENV")
    opt_out_of_telemetry()
    return path
