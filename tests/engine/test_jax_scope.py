"""No mesh, trace or JAX setting of the caller's reaches the engine, and a forked child is told what to do."""

import contextlib
import multiprocessing
import warnings

import jax
import numpy as np
import pytest

import mirjax
from support.engines import engine, greedy, random_prompts
from support.oracle import assert_same_answer

PROMPTS = random_prompts(20, 5)
SETTINGS = {
    "jax_transfer_guard": "disallow_explicit",
    "jax_enable_x64": True,
    "jax_numpy_dtype_promotion": "strict",
    "jax_numpy_rank_promotion": "raise",
    "jax_default_matmul_precision": "bfloat16",
    "jax_default_prng_impl": "rbg",
    "jax_debug_nans": True,
    "jax_debug_infs": True,
    "jax_disable_jit": True,
}


def trainers_mesh():
    return jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices("cpu")[:4])


@contextlib.contextmanager
def set_for_the_process():
    names = [*SETTINGS, *(name for name in jax.config.values if name.startswith("jax_transfer_guard_"))]
    before = {name: jax.config.values[name] for name in names}
    try:
        for name, value in SETTINGS.items():
            jax.config.update(name, value)
        yield
        assert {name: jax.config.values[name] for name in SETTINGS} == SETTINGS
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


def use_everything(tiny, folder):
    """Of a shape that no other test compiles, so that its programs are traced here."""
    with engine(tiny, num_pages=61, host_pages=8) as llm:
        completions = llm.generate(PROMPTS, greedy())
        llm.offload_cache()
        completions.append(llm.submit(PROMPTS[0], greedy()).result(timeout=300))
        llm.update_weights(mirjax.tensors_of(mirjax.load_model(tiny, progress=False)))
        llm.update_weights(llm.weights())
        llm.sleep()
        llm.wake()
        handle = llm.submit(PROMPTS[1], greedy())
        llm.step()
        llm.save(folder / "snapshot")
        with llm.fork() as fork, mirjax.LLM.restore(folder / "snapshot", compilation_cache=False) as restored:
            completions += [each.result() for each in (handle, *fork.handles(), *restored.handles())]
        assert llm.stats().failed_steps == 0
    mirjax.convert(tiny, folder / "converted", progress=False)
    return completions


def test_a_trainers_mesh_and_settings_do_not_reach_the_engine(tiny, tmp_path):
    mesh = trainers_mesh()
    with jax.set_mesh(mesh), set_for_the_process():
        completions = use_everything(tiny, tmp_path)
        assert jax.sharding.get_abstract_mesh() == mesh.abstract_mesh
    assert len(completions) == 6
    assert_same_answer(tiny, completions)


def test_the_engine_runs_while_its_caller_is_traced_and_under_the_older_mesh_context(tiny, llm):
    completions = []

    @jax.jit
    def traced(value):
        completions.extend(llm.generate(PROMPTS, greedy()))
        return value

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning), trainers_mesh():
        completions.extend(llm.generate(PROMPTS, greedy()))
    traced(np.float32(0))
    assert_same_answer(tiny, completions)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_an_error_that_names_spawn_and_leaves_the_parent_whole(tiny, llm):
    llm.generate(PROMPTS, greedy())
    handle, context = llm.submit(PROMPTS[0], greedy()), multiprocessing.get_context("fork")
    errors = context.SimpleQueue()

    def child():
        calls = (lambda: llm.generate([1]), handle.result, llm.step, llm.weights, lambda: engine(tiny))
        for call in (*calls, lambda: mirjax.load_model(tiny)):
            with pytest.raises(mirjax.MirjaxError, match="spawn"):
                call()
        llm.close()
        errors.put(llm.tokenizer.encode("a"))

    process = context.Process(target=child)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0 and errors.get() == llm.tokenizer.encode("a")
    assert_same_answer(tiny, [handle.result()])
