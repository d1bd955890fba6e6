"""Runs one request in an engine and in transformers, and finds the first place at which they part."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mirjax.checkpoints import convert
from mirjax.config import EngineConfig
from mirjax.engine.checkpoint import Checkpoint
from mirjax.frontend import read_pooling
from mirjax.llm import LLM
from mirjax.models import Abilities, model_config
from mirjax.models.layers.rope import takes_short_rope
from mirjax.models.schemes import read_quantization
from mirjax.types.errors import InvalidArgumentError, MirjaxError
from mirjax.types.params import SamplingParams

_SCRIPT = Path(__file__).with_name("transformers_script.py")
_TEXT = "The river rose in the night, and by 6 a.m. the ferry had stopped; nobody in town could say when it would run. "
_DECODES = 8
_MEAN: dict[str, Any] = {"pooling": "mean", "normalize": False, "truncate": False, "prefix": ""}
# A relative error is a mismatch if it is above this, and also this many times what rounding does to transformers.
_TOLERANCE, _ROUNDING_FACTOR = 1e-3, 4
# Where rounding explains more than this, it would hide a fault too.
_MOST_TOLERANCE = 0.25
_PLACES = {
    "logprobs": "the log-probabilities",
    "embedding": "the mean of the last hidden states",
    "labels": "the classifier's head",
}


class Difference(NamedTuple):
    """The relative error at one `place` in the model, and the most that rounding explains."""

    place: str
    error: float
    tolerance: float


class Comparison(NamedTuple):
    """The differences from transformers, in the order of the forward pass.

    Attributes:
        largest_logprob_error: The largest absolute error of a token's log-probability, if the model gives those.
    """

    version: str
    dtype: str
    tokens: int
    differences: list[Difference]
    largest_logprob_error: float | None

    @property
    def first_mismatch(self) -> Difference | None:
        return next((each for each in self.differences if not each.error <= each.tolerance), None)

    @property
    def first_inconclusive(self) -> Difference | None:
        return next((each for each in self.differences if not each.tolerance <= _MOST_TOLERANCE), None)


def torch_python() -> str:
    """The Python that runs transformers."""
    if python := os.environ.get("TORCH_PYTHON"):
        if shutil.which(python) is None:
            raise InvalidArgumentError(f"TORCH_PYTHON is {python}, which is no program; name a Python that has torch")
        return python
    if importlib.util.find_spec("torch") is None:
        raise InvalidArgumentError(
            "--check needs torch; install it, or set TORCH_PYTHON to a Python that has torch and transformers"
        )
    return sys.executable


def compare(checkpoint: Checkpoint, abilities: Abilities, config: EngineConfig, prompt_tokens: int) -> Comparison:
    """Compares a prefill and some decodes, or the embedding and any labels of a model that cannot generate."""
    source = checkpoint.source
    config = config.replace(dtype="float32") if config.dtype == "auto" else config
    # The engine is closed before transformers loads, so that only one of them holds the weights.
    with LLM(source.name, config, revision=source.commit) as llm:
        dtype, context = llm.config.dtype, llm.config.max_model_len
        prompt = _prompt(llm, max(min(prompt_tokens, context - _DECODES), 1))
        ours, output = _run(llm, abilities, prompt)
    task = {
        "prompt": prompt,
        "output": output,
        "generates": abilities.generate,
        "classifies": abilities.classify,
        "short_rope": takes_short_rope(model_config(checkpoint.settings), context),
        "dtype": dtype,
    }
    theirs, differences, layers = _run_transformers(checkpoint, task), [], len(ours) - 1
    if not abilities.generate:
        # `embed` applies the folder's sentence-transformers modules, which transformers does not know.
        finish = read_pooling(source, causal=not abilities.encoder_only).with_options(**_MEAN).finish
        theirs |= {name: finish(values) for name, values in theirs.items() if name.endswith("/embedding")}
    for name, values in ours.items():
        exact = theirs.get(f"exact/{name}")
        rounding = 0.0 if exact is None else _relative_error(theirs[f"rounded/{name}"], exact)
        tolerance = max(_TOLERANCE, _ROUNDING_FACTOR * rounding)
        differences.append(Difference(_place(name, layers), _relative_error(values, exact), tolerance))
    largest = float(abs(ours["logprobs"] - theirs["exact/logprobs"]).max()) if abilities.generate else None
    return Comparison(str(theirs["version"]), dtype, len(prompt) + len(output), differences, largest)


def _prompt(llm: LLM, length: int) -> list[int]:
    """Text where there is a tokenizer, since a model's activations can be extreme on random tokens."""
    if llm.tokenizer is None:
        return np.random.default_rng(0).integers(llm.vocab_size, size=length).tolist()
    tokens = llm.tokenizer.encode(_TEXT, add_special_tokens=False)
    return np.resize(tokens, length).tolist()


def _run(llm: LLM, abilities: Abilities, prompt: list[int]) -> tuple[dict[str, np.ndarray], list[int]]:
    """The arrays to compare, under the script's names, and the tokens that were generated."""
    if not abilities.generate:
        labels = {"labels": llm.classify([prompt])[0]} if abilities.classify else {}
        return {"embedding": llm.embed([prompt], **_MEAN)[0], **labels}, []
    reads: dict[str, Any] = {"prompt_logprobs": not abilities.encoder_decoder}
    reads["hidden_states"] = abilities.hidden_states and not llm.config.deterministic
    params = SamplingParams(max_tokens=_DECODES, temperature=0, ignore_eos=True, **reads)
    (completion,) = llm.generate([prompt], params)
    if completion.error:
        raise MirjaxError(f"the request for --check failed: {completion.error}")
    states = {str(layer): values for layer, values in sorted((completion.hidden_states or {}).items())}
    logprobs = [*(completion.prompt_logprobs or [None])[1:], *completion.logprobs]
    return states | {"logprobs": np.array(logprobs)}, completion.token_ids


def _location(checkpoint: Checkpoint, scratch: Path) -> dict[str, Any]:
    """Where transformers finds the model, and any adapter that is merged into it.

    It gets a quantised checkpoint dequantised, since it would round activations too, or need a GPU's kernels.
    """
    source = checkpoint.source
    if read_quantization(checkpoint.settings) is not None:
        convert(source.name, scratch, format="safetensors", revision=source.commit, dtype="float32", progress=False)
        return {"base": str(scratch), "revision": None, "adapter": None}
    root = source.root
    adapter = None if root is source else str(source.folder)
    return {"base": root.name if root.commit else str(root.folder), "revision": root.commit, "adapter": adapter}


def _run_transformers(checkpoint: Checkpoint, task: Mapping[str, Any]) -> dict[str, np.ndarray]:
    with tempfile.TemporaryDirectory(prefix="mirjax-check-") as folder:
        task_file, result_file = Path(folder, "task.json"), Path(folder, "result.npz")
        task_file.write_text(json.dumps({**task, **_location(checkpoint, Path(folder, "floats"))}), encoding="utf-8")
        # The script's own folder would otherwise come first on its path.
        variables = os.environ | {"PYTHONSAFEPATH": "1", "USE_HUB_KERNELS": "0"}
        command = [torch_python(), str(_SCRIPT), str(task_file), str(result_file)]
        child = subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace", check=False)
        if child.returncode:
            cause = child.stderr.strip().rpartition("\n")[2] or f"it ended with status {child.returncode}"
            raise MirjaxError(f"transformers cannot run this model, so there is nothing to compare with: {cause:.300}")
        with np.load(result_file) as arrays:
            return dict(arrays)


def _relative_error(values: np.ndarray, exact: np.ndarray | None) -> float:
    """The largest over the tokens of a hidden state, so that a fault in a few positions is not averaged away."""
    if exact is None or exact.shape != values.shape:
        return np.inf
    errors = np.linalg.norm(values - exact, axis=-1) / np.maximum(np.linalg.norm(exact, axis=-1), 1e-30)
    return float(errors.max())


def _place(name: str, states: int) -> str:
    if not name.isdecimal():
        return _PLACES[name]
    if name == "0":
        return "the embeddings"
    return f"layer {int(name) - 1}" + (" or the final norm" if int(name) == states - 1 else "")
