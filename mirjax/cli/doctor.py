"""Shows the versions, the devices, and the kernels and sizes that a model would get here or on a --target."""

import importlib.metadata
import os
import platform
import shutil
from pathlib import Path

import jax
from absl import flags
from tqdm.auto import tqdm

import mirjax
from mirjax.checkpoints.files import OnlySettingsError
from mirjax.cli.config_flags import define_model, read_batch_sizes, read_config, refuse_flags
from mirjax.config import EngineConfig
from mirjax.engine.build import Blueprint, blueprint
from mirjax.engine.checkpoint import Checkpoint, read_checkpoints
from mirjax.engine.placing import divide, place
from mirjax.frontend import Frontend, read_pooling
from mirjax.models import empty_model, weights_of
from mirjax.output_guard import local_path
from mirjax.runtime import Placement
from mirjax.runtime.batch import buckets
from mirjax.runtime.device import GIB
from mirjax.tools import check
from mirjax.tools.planning import costs, report
from mirjax.tools.planning.targets import TARGETS, AbsentPlacement, find_target
from mirjax.types.errors import CheckpointError, InvalidArgumentError, MirjaxError
from mirjax.types.params import SamplingParams
from mirjax.types.prompt import Prompt
from mirjax_kernels import native_library
from mirjax_kernels.files import write_whole

_PACKAGES = ("jax", "jaxlib", "jax-cuda12-plugin", "libtpu", "flax", "transformers")
_FOR_TARGET = "batch_sizes", "context_tokens", "dump"
_BATCH_SIZES = 1, 32
_COMPILED_TOKENS, _CHECKED_TOKENS = 2048, 128


def define(values: flags.FlagValues) -> None:
    text = f"Plans and compiles for a device that need not be there: {', '.join(TARGETS)}."
    flags.DEFINE_string("target", None, text, flag_values=values)
    text = "The decodes to compile for --target; by default 1, 32 and the largest."
    flags.DEFINE_list("batch_sizes", None, text, flag_values=values)
    flags.DEFINE_integer("context_tokens", 1024, "Each request's length in those.", lower_bound=1, flag_values=values)
    text = f"The prefill to compile, by default {_COMPILED_TOKENS}, or to --check, by default {_CHECKED_TOKENS}."
    flags.DEFINE_integer("prompt_tokens", None, text, lower_bound=2, flag_values=values)
    flags.DEFINE_string("dump", None, "A folder for the optimised HLO of those steps.", flag_values=values)
    text = "Runs the model, compares it with transformers, and names the first layer that differs. It needs torch."
    flags.DEFINE_boolean("check", False, text, flag_values=values)
    define_model(values)


def run(values: flags.FlagValues) -> int:
    config = read_config(values)
    if values.target is None:
        refuse_flags(values, _FOR_TARGET if values.check else (*_FOR_TARGET, "prompt_tokens"), "without --target")
    if values.check:
        _require_checkable(values, config)
    target = None if values.target is None else find_target(values.target)
    sizes = None if values.batch_sizes is None else read_batch_sizes(values)
    _show_versions()
    if target is None:
        _show_devices(config)
    else:
        # Before JAX starts, so that it loads the target's compiler and claims no device.
        os.environ.update(target.environment())
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_enable_compilation_cache", False)  # A cached program would report no spills.
        _row("target", f"{target.device_kind}, {target.memory / GIB:.1f} GiB")

    checkpoints, frontend = read_checkpoints(values.model, config, values.revision)
    shapes = [empty_model(checkpoint.settings) for checkpoint in checkpoints]
    if target is None:
        placement = place(config, shapes)
    else:
        placement = AbsentPlacement.on(target, divide(config, shapes), config.gpu_memory_utilization)
    draft = checkpoints[1].settings if checkpoints[1:] else None
    design = blueprint(checkpoints[0].settings, config, placement, frontend.most_image_rows, draft)
    _show_engine(checkpoints[0].source.name, design, placement)
    _show_weights(checkpoints)
    _check_first_use(checkpoints[0], frontend)
    if isinstance(placement, AbsentPlacement):
        _show_costs(design, placement, sizes, values)
    if values.check:
        tokens = values.prompt_tokens or _CHECKED_TOKENS
        return _show_comparison(check.compare(checkpoints[0], frontend.abilities, config, tokens))
    return 0


def _require_checkable(values: flags.FlagValues, config: EngineConfig) -> None:
    if values.target is not None:
        raise InvalidArgumentError("--check runs the model on this machine, and --target only compiles; give one")
    for name in ("quantization", "activation_dtype", "kv_cache_dtype"):
        if getattr(config, name) not in (None, "auto"):
            raise InvalidArgumentError(f"transformers would not round as {name} does, so --check takes no {name}")
    check.torch_python()


def _show_comparison(comparison: check.Comparison) -> int:
    """Returns the exit status."""
    _row("check", f"{comparison.tokens} tokens in {comparison.dtype}, against transformers {comparison.version}")
    if comparison.largest_logprob_error is not None:
        _row("log-probabilities", f"the largest error is {comparison.largest_logprob_error:.2g}")
    if first := comparison.first_mismatch:
        errors = f"its relative error is {first.error:.2g}, where rounding explains {first.tolerance:.2g}"
        _row("result", f"DIFFERS first in {first.place}: {errors}")
        return 1
    if first := comparison.first_inconclusive:
        cause = f"rounding in {comparison.dtype} explains a relative error of {first.tolerance:.2g}"
        _row("result", f"INCONCLUSIVE from {first.place} on, where {cause}; run and check this model in float32")
        return 1
    _row("result", f"agrees, with relative errors of at most {max(each.error for each in comparison.differences):.2g}")
    return 0


def _show_versions() -> None:
    installed = {
        (package.name or "").replace("_", "-").lower(): package.version
        for package in reversed(list(importlib.metadata.distributions()))  # The first on the path is the one in use.
    }
    _row("mirjax", mirjax.__version__)
    _row("python", platform.python_version())
    for name in _PACKAGES:
        _row(name, installed.get(name, "not installed"))


def _show_devices(config: EngineConfig) -> None:
    on_cpu = Placement.default(config.gpu_memory_utilization).platform == "cpu"
    for device in jax.local_devices():
        _row(f"device {device.id}", f"{device.device_kind}, {Placement((device,)).free_bytes() / GIB:.1f} GiB free")
    if on_cpu and shutil.which("nvidia-smi"):
        _row("note", "this machine has an NVIDIA driver, but JAX uses no GPU; install mirjax[cuda12]")


def _show_engine(name: str, design: Blueprint, placement: Placement) -> None:
    config, memory = design.config, design.memory
    _row("model", f"{name}, {memory.weights / GIB:.2f} GiB in {config.dtype}")
    if (split := placement.split).size > 1:
        ways = f"heads split {split.tensor} ways"
        if split.experts > 1:
            ways += f", experts in {split.experts} groups"
        _row("mesh", f"{split.replicas} replicas on {split.devices} devices each, {ways}; sizes are one device's")
    if design.model.cache_specs:
        for pool in config.pools:
            _row("pool", f"{pool.capacity}, {pool.pages * pool.page_bytes / GIB:.2f} GiB, for {pool.purpose}")
    _row("step", f"{config.max_num_seqs} requests and {config.max_num_batched_tokens} tokens at most")
    parts = {"weights": memory.weights, "pools": memory.pools, "step": memory.step, "sampler slots": memory.slots}
    parts |= {"adapters": memory.loras, "autotuning": memory.autotuning, "spare": memory.spare - memory.pools}
    shares = ", ".join(f"{part} {size / GIB:.2f}" for part, size in parts.items() if size)
    _row("memory", f"{memory.budget / GIB:.2f} GiB: {shares}")
    for field, choice in design.backends.items():
        _row(field, f"{choice.name}, as {choice.reason}")
    if placement.platform == "cpu":
        packed = any(weight.layout.packing for weight in weights_of(design.model))
        problem = native_library().problem or (packed and native_library("quantized").problem)
        _row("matmul", f"xla, as {problem}" if problem else "native")


def _show_weights(checkpoints: list[Checkpoint]) -> None:
    for checkpoint, label in zip(checkpoints, ("weights", "draft weights"), strict=False):
        if checkpoint.missing and not isinstance(checkpoint.missing, OnlySettingsError):
            raise checkpoint.missing
        if checkpoint.tensors is None:
            _row(label, f"not checked, and LLM would refuse: {checkpoint.missing}")
        else:
            _row(label, f"{checkpoint.tensors.name}; every name and shape suits the config")
        if checkpoint.headless:
            _row("note", "there is no lm_head.weight, so the model can embed, but not generate or score")


def _check_first_use(checkpoint: Checkpoint, frontend: Frontend) -> None:
    """Checks the tokenizer, the generation config and the pooling, which `LLM` reads only at their first use."""
    _row("tokenizer", "none, so prompts must be token ids" if frontend.tokenizer is None else "loads")
    generates = _can_generate(frontend)
    # A request that has `SamplingParams` still takes the checkpoint's bans, stops and time limit.
    if generates and (refusal := frontend.read(Prompt(token_ids=[0]), SamplingParams()).refusal):
        raise CheckpointError(f"under the checkpoint's generation config, every request is refused: {refusal.message}")
    try:
        if generates:
            _ = frontend.default_params
    except CheckpointError as error:
        _row("default_params", f"refused, as {error}")
    try:
        if checkpoint.source.fetch("modules.json"):
            pooling = read_pooling(checkpoint.source, causal=frontend.causal)
            _row("embed", f"vectors of {pooling.output_width(frontend.width)} values, as modules.json says")
    except CheckpointError as error:
        if not generates and not frontend.abilities.classify:
            raise
        _row("embed", f"refused, as {error}")


def _can_generate(frontend: Frontend) -> bool:
    try:
        frontend.require_ability("generate")
    except InvalidArgumentError:
        return False
    return True


def _show_costs(
    design: Blueprint, placement: AbsentPlacement, sizes: list[int] | None, values: flags.FlagValues
) -> None:
    if design.model.abilities.encoder_only:
        _row("note", "an encoder has no decode or prefill step to compile")
        return
    largest = min(buckets(design.config)[-1].rows, design.config.max_num_seqs)
    sizes = sizes or [*(size for size in _BATCH_SIZES if size < largest), largest]
    works = [costs.decode(design, size, values.context_tokens) for size in dict.fromkeys(sizes)]
    works.append(costs.prefill(design, values.prompt_tokens or _COMPILED_TOKENS))
    if missing := placement.target.missing_compiler():
        raise MirjaxError(missing)
    folder = None if values.dump is None else _dump_folder(values.dump)
    found = []
    for work in tqdm(works, "Compiling", unit="program", leave=False, disable=not design.config.progress):
        found.append(costs.cost_of(work, placement))
        if folder is not None:
            write_whole(folder / f"{str(work).replace(' ', '_')}.hlo.txt", found[-1].hlo.encode())
    print(f"\n{report.table(found)}")


def _dump_folder(name: str) -> Path:
    folder = local_path("--dump", name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidArgumentError(f"--dump must be a folder, but {name} cannot be one ({error.strerror})") from error
    return folder


def _row(name: str, value: str) -> None:
    print(f"{name:19}{value}", flush=True)
