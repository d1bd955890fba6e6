"""Shows the versions, the devices, and the kernel and sizes that a model would get here."""

import importlib.metadata
import platform
import shutil

import jax
from absl import flags

import mirjax
from mirjax.cache_spec import OwnSpec
from mirjax.checkpoints import Source
from mirjax.cli.config_flags import define_model, read_config
from mirjax.engine.build import blueprint
from mirjax.engine.load import find_draft
from mirjax.engine.placing import place
from mirjax.frontend import Frontend
from mirjax.models import Settings, model_config
from mirjax.pools import Kind
from mirjax.runtime import Placement
from mirjax.runtime.device import GIB
from mirjax_kernels import native_library

_PACKAGES = ("jax", "jaxlib", "jax-cuda12-plugin", "libtpu", "flax", "transformers")


def define(values: flags.FlagValues) -> None:
    define_model(values)


def run(values: flags.FlagValues) -> int:
    config = read_config(values)
    installed = {
        (each.name or "").replace("_", "-").lower(): each.version for each in importlib.metadata.distributions()
    }
    _row("mirjax", mirjax.__version__)
    _row("python", platform.python_version())
    for name in _PACKAGES:
        _row(name, installed.get(name, "not installed"))
    on_cpu = Placement.default().platform == "cpu"
    for device in jax.local_devices():
        _row(f"device {device.id}", f"{device.device_kind}, {Placement((device,)).free_bytes() / GIB:.1f} GiB free")
    if on_cpu and shutil.which("nvidia-smi"):
        _row("note", "this machine has an NVIDIA driver, but JAX uses no GPU; install mirjax[cuda12]")

    source = Source.find(values.model, values.revision)
    draft = None if config.speculation in (None, "ngram") else _settings(find_draft(str(config.speculation)))
    settings = _settings(source)
    frontend = Frontend(None, {}, settings.values, processor=source.read_processor, image_options=config.image_options)
    placement = place(config, [model_config(each) for each in (settings, draft) if each])
    design = blueprint(settings, config, placement, frontend.most_image_rows, draft)
    config = design.config
    _row("model", f"{source.name}, {design.weight_bytes / GIB:.2f} GiB in {config.dtype}")
    if (split := placement.split).size > 1:
        ways = f"heads split {split.tensor} ways" + f", experts in {split.experts} groups" * (split.experts > 1)
        _row("mesh", f"{split.replicas} replicas on {split.devices} devices each, {ways}; sizes are one device's")
    for pool in config.pools if design.model.cache_specs else ():
        layers = f"{pool.layers} layers" + (f" with a window of {pool.window}" if pool.window else "")
        purpose = {Kind.FEATURES: "image features", Kind.CROSS: f"cross-attention in {layers}"}.get(pool.kind, layers)
        purpose = "your attention" if isinstance(pool.specs[0], OwnSpec) else purpose
        unit = "slots of state" if pool.kind is Kind.RECURRENT else f"pages of {pool.page_size} tokens"
        size = f"{pool.pages * pool.page_bytes / GIB:.2f} GiB"
        _row("pool", f"{pool.pages} {unit}, {size}, for {purpose}")
    _row("step", f"{config.max_num_seqs} requests and {config.max_num_batched_tokens} tokens at most")
    _row("attention", f"{design.kernel.name}, as {design.kernel.reason}")
    if placement.platform == "cpu":
        _row("matmul", "native" if placement.native else f"xla, as {native_library().problem}")
    return 0


def _settings(source: Source) -> Settings:
    return Settings(source.read_json("config.json", required=True))


def _row(name: str, value: str) -> None:
    print(f"{name:19}{value}", flush=True)
