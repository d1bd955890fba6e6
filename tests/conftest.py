import functools
import os

import jax
import pytest

if not any(map(os.path.exists, ("/dev/accel0", "/dev/vfio/0"))):
    # With no TPU here, libtpu would still ask the cloud's metadata server what machine it is on.
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
# Test processes share a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 8)
pytest.register_assert_rewrite("support")


@pytest.fixture(autouse=True)
def quick_compiles(request, monkeypatch):
    """Tiny models take far longer to compile than to run, so LLVM does not optimise them. XLA's own passes all run.

    Where jax still has the older code generator, which is then three times as quick, the engine's programs use it.
    """
    from mirjax.runtime.programs import crowded_with_code

    if crowded_with_code():
        jax.clear_caches()
    tiny = jax.default_backend() == "cpu" and not request.node.get_closest_marker("real_model")
    jax.config.update("jax_disable_most_optimizations", tiny)
    if tiny and jax.__version_info__ < (0, 11) and not request.node.get_closest_marker("usual_code"):
        options = {"xla_cpu_use_fusion_emitters": False}
        compile_quickly = functools.partialmethod(jax.stages.Lowered.compile, compiler_options=options)
        monkeypatch.setattr(jax.stages.Lowered, "compile", compile_quickly)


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
