import os

import pytest

if not any(map(os.path.exists, ("/dev/accel0", "/dev/vfio/0"))):
    # With no TPU here, libtpu would still ask the cloud's metadata server what machine it is on.
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
# Test processes share a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
pytest.register_assert_rewrite("support")


@pytest.fixture(autouse=True)
def quick_compiles(request):
    """Tiny models take far longer to compile than to run, so LLVM does not optimise them. XLA's own passes all run."""
    import jax

    from mirjax.runtime.programs import crowded_with_code

    if crowded_with_code():
        jax.clear_caches()
    tiny = jax.default_backend() == "cpu" and not request.node.get_closest_marker("real_model")
    jax.config.update("jax_disable_most_optimizations", tiny)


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
