import functools
import gc
import importlib.metadata
import os
import signal

import jax
import pytest

if not any(map(os.path.exists, ("/dev/accel0", "/dev/vfio/0"))):
    # With no TPU here, libtpu would still ask the cloud's metadata server what machine it is on.
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
# Test processes share a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# No test follows the tiles that its user has tuned.
os.environ["MIRJAX_TILES"] = ""
jax.config.update("jax_num_cpu_devices", 8)
# A shell's background job ignores Ctrl-C, and the tests that press it would wait in vain.
signal.signal(signal.SIGINT, signal.default_int_handler)
pytest.register_assert_rewrite("support")
# Tracing makes millions of objects, and at the usual threshold a tenth of the time goes to looking for cycles.
gc.set_threshold(100_000)
# `make test-tunix` runs these, in an environment of their own.
collect_ignore = [] if any(importlib.metadata.distributions(name="google-tunix")) else ["tunix"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """The tests of a file share their engines' programs, so they go to one process unless they name a group."""
    for marker in ("install", "full_size", "peers"):
        if marker not in config.option.markexpr:
            items[:] = [item for item in items if not item.get_closest_marker(marker)]
    for item in items:
        placed = item.get_closest_marker("xdist_group") or item.get_closest_marker("offline_compile")
        if not placed and item.path.parent.name != "kernels":
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}.{item.path.stem}"))


@pytest.fixture(autouse=True)
def quick_compiles(request, monkeypatch):
    """Tiny models take far longer to compile than to run, so LLVM does not optimise them. XLA's own passes all run.

    Where jax still has the older code generator, which is then three times as quick, the engine's programs use it.
    A `real_model` is optimised, and `usual_code` gets neither shortcut, since both can change the order of a sum.
    """
    from mirjax.runtime.programs import crowded_with_code

    published, usual = map(request.node.get_closest_marker, ("real_model", "usual_code"))
    if crowded := crowded_with_code():
        jax.clear_caches()
    if crowded or published:
        gc.collect()
    on_cpu = jax.default_backend() == "cpu"
    jax.config.update("jax_disable_most_optimizations", on_cpu and not published and not usual)
    if on_cpu and jax.__version_info__ < (0, 11) and not usual:
        options = {"xla_cpu_use_fusion_emitters": False}
        compile_quickly = functools.partialmethod(jax.stages.Lowered.compile, compiler_options=options)
        monkeypatch.setattr(jax.stages.Lowered, "compile", compile_quickly)


@pytest.fixture(scope="session", autouse=True)
def default_cache(tmp_path_factory):
    """An engine with the default `compilation_cache` writes nothing in its user's."""
    from mirjax.runtime import compilation_cache

    home = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compilation_cache, "cache_home", lambda: home)
        yield


@pytest.fixture(scope="session", autouse=True)
def shared_programs(tmp_path_factory, worker_id):
    """The workers of a run share JAX's persistent cache, so XLA compiles each program once.

    With `JAX_COMPILATION_CACHE_DIR`, several runs do. The processes that tests start do not inherit that.
    """
    from jax.experimental.compilation_cache import compilation_cache

    run = tmp_path_factory.getbasetemp() if worker_id == "master" else tmp_path_factory.getbasetemp().parent
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
    compilation_cache.set_cache_dir(os.environ.pop("JAX_COMPILATION_CACHE_DIR", str(run / "programs")))
    compilation_cache.reset_cache()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny Llama with a tokenizer."""
    from support.checkpoints import make_checkpoint

    return make_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def llm(tiny):
    from support.engines import assert_idle, engine

    with engine(tiny) as llm:
        yield llm
        assert_idle(llm)


@pytest.fixture
def on_cpus():
    """For tests that need several devices, whatever accelerator there is."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Engines take a GPU's buckets, its form of the step and its thread for dispatch, on whatever device there is."""
    from mirjax import EngineConfig
    from mirjax.runtime import Placement

    resolve = EngineConfig.resolve
    monkeypatch.setattr(EngineConfig, "resolve", lambda self, platform, **sizes: resolve(self, "gpu", **sizes))
    monkeypatch.setattr(Placement, "dispatch_blocks", True)


@pytest.fixture
def without_cpp(monkeypatch):
    """As on a machine with no compiler. The matmuls are then those that accelerators run."""
    from mirjax_kernels import selection
    from mirjax_kernels.native import library

    monkeypatch.setenv("MIRJAX_NATIVE", "0")
    monkeypatch.setattr(library, "_default", library._default.__wrapped__)
    selection._automatic.cache_clear()
    yield
    selection._automatic.cache_clear()
