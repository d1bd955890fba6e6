"""Each request of a mixed batch gets the answer of transformers with peft, under its own adapter."""

import logging

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import mirjax
from mirjax.checkpoints.lora import read_lora
from support.adapters import make_adapter
from support.checkpoints import HYBRID_FAMILIES, WINDOW_FAMILIES, make_checkpoint, make_mxfp4_checkpoints
from support.encoder_checkpoints import make_t5_checkpoint
from support.engines import assert_idle, engine, greedy, random_prompts, tokens_of
from support.loras import assert_as_with_peft, peft_logprobs

KINDS = {
    "narrow": {},
    "wide": {"r": 8, "lora_alpha": 4, "target_modules": "all-linear", "use_rslora": True},
    "uneven": {
        "r": 3,
        "target_modules": ["k_proj", "v_proj", "o_proj", "up_proj"],
        "layers_to_transform": [1],
        "rank_pattern": {"v_proj": 5},
        "alpha_pattern": {"up_proj": 9},
    },
}
NAMES = ["wide", None, "narrow", "uneven", "wide"]
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
PROJECTION = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in KINDS}
    for seed, (name, fields) in enumerate(KINDS.items()):
        make_adapter(folders[name], tiny, seed=seed, **fields)
    return folders


def with_adapters(model, adapters, **fields):
    llm = engine(model, **{"max_loras": 2} | fields)
    for name, folder in adapters.items():
        llm.add_lora(name, folder)
    return llm


def mixed(llm, base, adapters, names=NAMES, length=9, tokens=7):
    """One prompt under each of the adapters, at once."""
    completions = llm.generate(random_prompts(length) * len(names), [greedy(tokens, lora=name) for name in names])
    for name, completion in zip(names, completions, strict=True):
        assert_as_with_peft(base, adapters.get(name), completion)
    assert len({tuple(completion.logprobs) for completion in completions}) >= len(set(names))
    return completions


def test_more_adapters_than_slots_cold_and_cached(tiny, adapters):
    with with_adapters(tiny, adapters) as llm:
        assert [each.cached_tokens for each in mixed(llm, tiny, adapters)] == [0, 0, 0, 0, 8]
        assert [each.cached_tokens for each in mixed(llm, tiny, adapters)] == [8] * 5
        assert_idle(llm)


def test_preempted_requests_keep_their_adapters(tiny, adapters):
    with with_adapters(tiny, adapters, max_loras=2, decode_headroom=0) as llm:
        names = ["wide", None, "narrow", "narrow"]
        prompts = random_prompts(100, 100, 100, 101)
        completions = llm.generate(prompts, [greedy(40, lora=name) for name in names])
        assert sum(each.preemptions for name, each in zip(names, completions, strict=True) if name)
        for name, completion in zip(names, completions, strict=True):
            assert_as_with_peft(tiny, adapters.get(name), completion)


def test_adding_replacing_and_removing_compile_nothing_and_spare_other_prefixes(tiny, adapters, caplog):
    with engine(tiny, max_loras=2) as llm:
        llm.warmup()
        compiled = llm.stats().compilations
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            llm.add_lora("a", adapters["narrow"])
            llm.add_lora("b", adapters["wide"])
            mixed(llm, tiny, {"a": adapters["narrow"], "b": adapters["wide"]}, ["a", "b", None])
            llm.add_lora("a", adapters["uneven"])
            after = mixed(llm, tiny, {"a": adapters["uneven"], "b": adapters["wide"]}, ["a", "b", None])
            llm.remove_lora("b")
        assert [each.cached_tokens for each in after] == [0, 8, 8]
        assert (list(llm.loras), llm.stats().compilations) == (["a"], compiled)
        assert "Compiling" not in caplog.text


def test_a_request_keeps_the_adapter_that_it_was_submitted_with(tiny, adapters):
    with with_adapters(tiny, {"a": adapters["narrow"], "b": adapters["uneven"]}) as llm:
        handles = [llm.submit(random_prompts(9)[0], greedy(12, lora=name)) for name in "ab"]
        llm.step()
        llm.add_lora("a", adapters["wide"])
        llm.remove_lora("b")
        handles.append(llm.submit(random_prompts(9)[0], greedy(12, lora="a")))
        llm.sleep("recompute")
        llm.wake()
        for handle, kind in zip(handles, ["narrow", "uneven", "wide"], strict=True):
            assert_as_with_peft(tiny, adapters[kind], handle.result())


def test_an_unknown_name_fails_its_request_alone(tiny, adapters):
    with with_adapters(tiny, adapters) as llm:
        bad, good = llm.generate(random_prompts(9, 9), [greedy(lora="wid"), greedy(lora="wide")])
        assert (bad.error_code, good.error) == (mirjax.ErrorCode.INVALID_PARAMS, None)
        assert "no adapter 'wid'" in bad.error and "wide" in bad.error
        assert "no adapter" in llm.score([[1]], [[2]], lora="none")[0].error
        with pytest.raises(mirjax.InvalidArgumentError, match="no adapter 'none'"):
            llm.remove_lora("none")


def test_scores_and_embeddings_take_an_adapter(tiny, adapters):
    (tokens,) = random_prompts(12)
    with with_adapters(tiny, adapters) as llm:
        (score,) = llm.score([tokens[:5]], [tokens[5:]], lora="wide")
        np.testing.assert_allclose(
            score.token_logprobs, peft_logprobs(tiny, adapters["wide"], tokens)[0][4:], atol=1e-4
        )
        apart, plain = llm.embed([tokens], lora="wide"), llm.embed([tokens])
        llm.update_weights(adapters["wide"])
        np.testing.assert_allclose(apart, llm.embed([tokens]), atol=1e-5)
        assert abs(apart - plain).max() > 1e-2


def test_a_dict_takes_its_scale_from_alpha(tiny, adapters):
    with with_adapters(tiny, adapters) as llm:
        tensors = load_file(adapters["narrow"] / "adapter_model.safetensors")
        llm.add_lora("scaled", tensors, alpha=3)
        llm.add_lora("plain", tensors)
        assert llm.loras["plain"] != llm.loras["scaled"] == llm.loras["narrow"]


def test_an_adapter_that_overflows_is_named_and_fails_its_request_alone(tiny, adapters):
    with with_adapters(tiny, adapters) as llm:
        llm.add_lora("huge", pair(fill=3e38))
        good, bad = llm.generate(random_prompts(9, 9), [greedy(lora="wide"), greedy(lora="huge")])
        assert bad.error_code == mirjax.ErrorCode.NOT_FINITE and "the adapter 'huge' has diverged" in bad.error
        assert_as_with_peft(tiny, adapters["wide"], good)


def pair(a=(2, 48), b=(48, 2), module=PROJECTION, fill=1.0):
    return {f"{module}.lora_A.weight": np.full(a, fill, np.float32), f"{module}.lora_B.weight": np.ones(b, np.float32)}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (pair(a=(2, 47)), r"A of \(2, 47\).*needs \(2, 48\)"),
        (pair(b=(48, 3)), r"B of \(48, 3\)"),
        (pair((17, 48), (48, 17)), "max_lora_rank=17"),
        (pair(fill=np.nan), "NaN"),
        (pair(module=PROJECTION.replace("q_proj", "qq_proj")), "does not have; did you mean"),
        (pair(module="lm_head"), "outside the decoder's blocks; merge it"),
        (dict(list(pair().items())[:1]), "only lora_A"),
        ({"weight": np.ones((2, 2))}, "end in .lora_A.weight"),
        ({}, "no LoRA tensor"),
        (5, "of type int"),
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
    ],
)
def test_a_bad_adapter_is_refused_and_changes_nothing(tiny, adapters, tmp_path, source, message):
    if isinstance(source, dict) and source.keys() & {"use_dora", "modules_to_save", "trainable_token_indices"}:
        make_adapter(tmp_path, tiny, **source)
        source = tmp_path
    with with_adapters(tiny, {"a": adapters["narrow"]}) as llm:
        before = llm.loras
        with pytest.raises(mirjax.MirjaxError, match=message):
            llm.add_lora("a", source)
        assert llm.loras == before


def test_an_engine_with_no_max_loras_takes_adapters_too(tiny, adapters):
    with with_adapters(tiny, adapters, max_loras=None) as llm:
        mixed(llm, tiny, adapters)


@pytest.mark.slow
def test_snapshots_forks_and_records_carry_adapters(tiny, adapters, tmp_path):
    with with_adapters(tiny, adapters) as llm:
        with llm.record() as run:
            for name in ("wide", "narrow", "uneven"):
                llm.submit(random_prompts(9)[0], greedy(12, lora=name))
            llm.step()
            llm.remove_lora("narrow")
        run.save(tmp_path / "run")
        assert len(list(mirjax.replay(mirjax.Run.load(tmp_path / "run")))) == 1
        llm.save(tmp_path / "snapshot")
        with pytest.raises(mirjax.InvalidArgumentError, match="max_lora_rank=8"):
            llm.fork(max_lora_rank=4)
        for other in (llm.fork(), mirjax.LLM.restore(tmp_path / "snapshot", progress=False, compilation_cache=False)):
            with other:
                assert other.loras == llm.loras and len(other.state.running) == 2
                for handle, name in zip(other.handles(), ["wide", "narrow", "uneven"], strict=True):
                    assert_as_with_peft(tiny, adapters[name], handle.result())


@pytest.mark.slow
def test_a_hand_over_needs_the_adapter_on_both_engines(tiny, adapters):
    with with_adapters(tiny, adapters) as llm, with_adapters(tiny, {"other name": adapters["wide"]}) as prefill:
        llm.pair(prefill)
        mixed(llm, tiny, adapters, ["wide", "narrow"])
        assert (llm.stats().handovers, llm.stats().failed_handovers) == (1, 1)


@pytest.mark.slow
@pytest.mark.redundant
def test_speculation_changes_no_adapters_answer(tiny, adapters):
    with with_adapters(tiny, adapters, speculation=str(tiny)) as llm:
        mixed(llm, tiny, adapters, ["narrow", None], tokens=40)
        assert 0 < llm.stats().accepted_drafts < llm.stats().drafts


@pytest.mark.slow
@pytest.mark.redundant
def test_an_adapter_on_a_quantised_base_is_the_trainers(tiny, adapters):
    model = mirjax.load_model(tiny, lora=adapters["wide"], quantization="int8", progress=False)
    with with_adapters(tiny, adapters, quantization="int8") as llm:
        (completion,) = llm.generate(random_prompts(9), greedy(lora="wide"))
        rounded = llm.weights()
    tokens = completion.prompt_token_ids + completion.token_ids
    np.testing.assert_allclose(model.logprobs(tokens)[9:], completion.logprobs, atol=1e-4)
    with with_adapters(tiny, adapters, weights=rounded) as llm:
        (same,) = llm.generate(random_prompts(9), greedy(lora="wide"))
    assert tokens_of([same]) == tokens_of([completion])
    np.testing.assert_allclose(same.logprobs, completion.logprobs, atol=1e-4)


@pytest.mark.slow
def test_an_accelerators_form_of_the_step_gives_the_same(tiny, adapters, as_on_a_gpu, without_cpp):
    with with_adapters(tiny, adapters, max_num_seqs=2, attention="xla") as llm:
        assert llm._core.runner.loras.layout.implementation == "dense"
        mixed(llm, tiny, adapters)


FAMILIES = {
    "gpt-oss": (*WINDOW_FAMILIES["gpt-oss"], {"target_modules": ["q_proj", "o_proj"], **EXPERTS}),
    "qwen3-next": (*HYBRID_FAMILIES["qwen3-next"], {"target_modules": "all-linear"}),
    "qwen3-moe": (*WINDOW_FAMILIES["qwen3-moe"], {"target_modules": "all-linear"}),
    "gemma3": (*WINDOW_FAMILIES["gemma3"], {"target_modules": "all-linear"}),
    "qwen3.5": (*HYBRID_FAMILIES["qwen3.5"], {"target_modules": "all-linear"}),
    "llama": ("Llama", {"intermediate_size": 81}, {"target_modules": "all-linear"}),
}


@pytest.mark.slow
@pytest.mark.usefixtures("on_cpus")
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        pytest.param("qwen3-next", {"tensor_parallel_size": 2}, marks=pytest.mark.redundant),
        ("gpt-oss", {"data_parallel_size": 2, "expert_parallel_size": 2}),
        pytest.param("llama", {"tensor_parallel_size": 4}, marks=pytest.mark.redundant),
        pytest.param("qwen3-moe", {"tensor_parallel_size": 4, "expert_parallel_size": 2}, marks=pytest.mark.redundant),
        *(pytest.param(name, {"scan_layers": False}, marks=pytest.mark.redundant) for name in FAMILIES),
    ],
    ids=str,
)
def test_every_family_and_every_sharding(tmp_path, family, sizes):
    kind, settings, fields = FAMILIES[family]
    base = make_checkpoint(tmp_path / "base", kind, tokenizer=False, **settings)
    folders = {name: tmp_path / name for name in ("a", "b")}
    make_adapter(folders["a"], base, r=4, **fields)
    make_adapter(folders["b"], base, seed=1, target_modules=["v_proj"])
    with with_adapters(base, folders, max_loras=1, max_lora_rank=4, max_num_seqs=2, **sizes) as llm:
        mixed(llm, base, folders, ["a", "b", None], length=13, tokens=1)
        mixed(llm, base, folders, ["a", "b", None], length=13, tokens=1)


@pytest.mark.slow
@pytest.mark.redundant
def test_an_adapter_on_experts_in_mxfp4(tmp_path):
    packed, plain = make_mxfp4_checkpoints(tmp_path)
    make_adapter(tmp_path / "a", plain, **FAMILIES["gpt-oss"][2])
    with with_adapters(packed, {"a": tmp_path / "a"}) as llm:
        mixed(llm, plain, {"a": tmp_path / "a"}, ["a", None])


def test_an_older_adapter_with_a_module_for_each_expert_is_stacked(tmp_path):
    base = make_checkpoint(tmp_path, "Qwen3Moe", tokenizer=False, **WINDOW_FAMILIES["qwen3-moe"][1])
    generator, expert = np.random.default_rng(0), "model.layers.1.mlp.experts.4"
    shapes = {
        "up_proj.lora_A": (2, 48),
        "up_proj.lora_B": (24, 2),
        "down_proj.lora_A": (3, 24),
        "down_proj.lora_B": (48, 3),
    }
    tensors = {f"{expert}.{name}.weight": generator.normal(size=shape) for name, shape in shapes.items()}
    stacked = read_lora(tensors, mirjax.load_model(base, progress=False))
    for name, fused, rows in (("up_proj", "gate_up_proj", np.s_[24:]), ("down_proj", "down_proj", np.s_[:])):
        a, b, scale = stacked[f"model.layers.1.mlp.experts.{fused}"]
        expected = np.zeros((6, b.shape[1], a.shape[2]))
        expected[4, rows] = tensors[f"{expert}.{name}.lora_B.weight"] @ tensors[f"{expert}.{name}.lora_A.weight"]
        np.testing.assert_allclose(scale * b @ a, expected, atol=1e-5)
    with engine(base, lora_experts=False) as llm, pytest.raises(mirjax.InvalidArgumentError, match="lora_experts=True"):
        llm.add_lora("a", tensors)


@pytest.mark.parametrize("targets", ["all-linear", ["experts.gate_up_proj"], ["experts.down_proj"]])
def test_a_dict_in_the_layout_of_pefts_file_is_the_same_adapter(tmp_path, targets):
    base = make_checkpoint(tmp_path, "Qwen3Moe", tokenizer=False, **WINDOW_FAMILIES["qwen3-moe"][1])
    model = mirjax.load_model(base, lora=mirjax.LoRA(2, 6, targets), progress=False)
    generator = np.random.default_rng(0)
    nnx.update(model, jax.tree.map(lambda p: generator.random(p.shape, np.float32), nnx.state(model, nnx.LoRAParam)))
    tensors = mirjax.lora_tensors(model)
    jax.tree.map(np.testing.assert_array_equal, read_lora(tensors, model, alpha=6), read_lora(model, model))
    with pytest.raises(mirjax.CheckpointError, match="fit no parameter of the experts"):
        read_lora({name: tensor[:, 1:] for name, tensor in tensors.items()}, model)
    with pytest.raises(mirjax.InvalidArgumentError, match="does not say the adapter's alpha"):
        mirjax.load_model(base, lora=tensors, progress=False)


def test_a_dict_whose_scale_peft_may_have_changed_is_refused(tmp_path):
    base = make_checkpoint(tmp_path / "base", "Qwen3Moe", tokenizer=False, **WINDOW_FAMILIES["qwen3-moe"][1])
    make_adapter(tmp_path / "a", base, target_modules=["q_proj", "gate_proj", "up_proj"])
    with pytest.raises(mirjax.InvalidArgumentError, match="give the adapter's folder"):
        read_lora(load_file(tmp_path / "a/adapter_model.safetensors"), mirjax.load_model(base, progress=False), alpha=8)


def test_an_encoder_decoder_says_to_merge(tmp_path, adapters):
    with engine(make_t5_checkpoint(tmp_path)) as llm, pytest.raises(mirjax.InvalidArgumentError, match="merge this"):
        llm.add_lora("a", adapters["narrow"])
