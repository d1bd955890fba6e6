"""An engine with an 8-bit KV cache gives the answer of transformers with K and V rounded alike, on every path."""

import dataclasses
import logging

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import mirjax
from mirjax.engine.build import blueprint
from mirjax.models import Settings
from mirjax.runtime import Placement
from mirjax.simulation import MODELS, Step
from mirjax.simulation.layout import lay_out, lay_out_prefill
from mirjax.snapshots.settings import changes
from mirjax_kernels import KV_CACHE_DTYPES
from support.checkpoints import make_checkpoint
from support.encoder_checkpoints import make_bert_checkpoint, make_t5_checkpoint
from support.engines import assert_idle, engine, greedy, random_prompts, run_by_hand
from support.families import make_family
from support.marks import redundant
from support.rounded_oracle import assert_same_rounded_answer, decoder_logprobs, seq2seq_logprobs, sliding_logprobs
from support.schedules import repeat
from support.snapshots import TIGHT, finish, in_mid_flight, results

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("on_cpus")]
INT8 = TIGHT | {"kv_cache_dtype": "int8"}
SMOLLM2_360M = {
    **{"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 49152, "tie_word_embeddings": True},
    **{"hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32, "max_position_embeddings": 8192},
    **{"num_attention_heads": 15, "num_key_value_heads": 5},
}


def judge(model, completions, kv_cache_dtype="int8"):
    assert_same_rounded_answer(kv_cache_dtype, completions, decoder_logprobs, model)


def assert_takes_the_planned_bytes(llm):
    """Of one device, with any draft model's pages."""
    arrays = jax.tree.leaves([runner.allocate().pages for runner in llm._core.runner.parts])
    assert sum(array.addressable_shards[0].data.nbytes for array in arrays) == llm.config.pool_bytes


@pytest.mark.parametrize(("name", "attention"), [("int8", "auto"), redundant("fp8", "auto"), redundant("fp8", "xla")])
def test_cold_chunked_cached_offloaded_and_preempted_requests(tiny, name, attention):
    llm, (prompt, *others) = (
        engine(tiny, **TIGHT, kv_cache_dtype=name, attention=attention, host_pages=40),
        (random_prompts(45, 20, 21)),
    )
    (cold,), plans = run_by_hand(llm, [prompt], greedy())
    assert [span.length for plan in plans[:2] for span in plan.spans] == [32, 13]
    (cached,) = llm.generate(prompt[:42] + others[0][:5], greedy())
    assert (cached.cache_source, cached.cached_tokens) == ("device", 42)
    llm.offload_cache()
    (offloaded,) = llm.generate(prompt, greedy())
    assert (offloaded.cache_source, offloaded.cached_tokens) == ("host", 44)
    crowded = llm.generate(others, greedy(30))
    assert any(completion.preemptions for completion in crowded)
    judge(tiny, [cold, cached, offloaded, *crowded], name)
    assert_takes_the_planned_bytes(llm)
    assert_idle(llm)


@pytest.mark.parametrize("way", ["fork", redundant("restore")])
def test_a_copy_carries_the_pages_and_one_in_another_format_recomputes_them(tiny, way, tmp_path, caplog):
    def copy(**fields):
        if way == "fork":
            return llm.fork(**fields)
        llm.save(tmp_path)
        return mirjax.LLM.restore(tmp_path, compilation_cache=False, progress=False, **fields)

    llm = engine(tiny, **INT8, host_pages=40)
    in_mid_flight(llm)
    with caplog.at_level(logging.INFO, "mirjax"):
        same, other = copy(), copy(kv_cache_dtype="fp8")
    assert (same.config.kv_cache_dtype, same.stats().running, same.stats().preempted) == ("int8", 2, 0)
    assert (other.stats().pages_in_use, other.stats().preempted) == (0, 2) and "kv_cache_dtype" in caplog.text
    completions = finish(same)
    assert results(completions) == results(finish(llm))
    judge(tiny, completions[:2])
    if way == "restore":
        judge(tiny, finish(other)[1:2], "fp8")


def test_a_snapshot_that_is_older_than_the_field_had_floats():
    config = mirjax.EngineConfig().resolve("cpu", context=99, token_bytes=8, spare_bytes=2**20)
    after = config.to_dict()
    before = {name: value for name, value in after.items() if name != "kv_cache_dtype"}
    assert changes(before, after, config) == []
    assert changes(before, after | {"kv_cache_dtype": "int8"}, config) == ["kv_cache_dtype"]


def test_engines_in_two_formats_cannot_pair(tiny):
    for other in ("auto", "fp8"):
        with pytest.raises(mirjax.PeerError, match=r"give both the same dtype, kv_cache_dtype.*kv_cache_dtype=int8"):
            engine(tiny, **INT8).pair(engine(tiny, **TIGHT, kv_cache_dtype=other))


@pytest.mark.redundant
@pytest.mark.parametrize("sockets", [False, True])
def test_a_sharded_engine_prefills_for_another(tiny, sockets):
    mesh = Mesh(np.array(jax.devices("cpu")[2:4]), ("model",))
    with engine(tiny, **INT8, mesh=mesh) as prefiller, engine(tiny, **INT8) as decoder:
        assert (
            prefiller.config.tensor_parallel_size == 2 and 2 * prefiller.config.pool_bytes == decoder.config.pool_bytes
        )
        decoder.pair(prefiller.listen() if sockets else prefiller)
        completions = decoder.generate(random_prompts(37, 9), greedy(9))
        assert (decoder.stats().handovers, decoder.stats().computed_tokens) == (2, 16)
        completions += prefiller.generate(random_prompts(21, seed=1), greedy())
        assert_takes_the_planned_bytes(prefiller)
    judge(tiny, completions)


@pytest.mark.redundant
@pytest.mark.parametrize(
    ("family", "name", "pools"),
    [
        ("gpt-oss", "int8", {"full": "int8", "window": "int8"}),
        ("gemma4", "fp8", {"full": "fp8", "window": "fp8"}),
        ("qwen3-next", "int8", {"full": "int8", "recurrent": None}),
        ("deepseek-v3", "fp8", {"full": "fp8"}),
    ],
)
def test_windows_shared_pages_recurrent_state_and_latents(tmp_path, family, name, pools):
    model, (prompt,) = make_family(tmp_path, family), random_prompts(41)
    llm = engine(model, kv_cache_dtype=name, max_num_seqs=1)
    assert {pool.kind: pool.kv_cache_dtype for pool in llm.config.pools} == pools
    completions = [llm.generate(prompt, greedy())[0] for _ in range(2)]
    assert completions[1].cached_tokens >= 32
    judge(model, completions, name)
    assert_takes_the_planned_bytes(llm)


@pytest.mark.redundant
def test_a_context_that_slides(tiny):
    llm = engine(tiny, **INT8, context_overflow="slide", max_model_len=20)
    completions = llm.generate(random_prompts(3, 50), greedy(30))
    assert [len(completion.token_ids) for completion in completions] == [30, 30]
    assert_same_rounded_answer("int8", completions, sliding_logprobs, tiny, 20, 4)


@pytest.mark.redundant
def test_cross_attention(tmp_path):
    llm = engine(model := make_t5_checkpoint(tmp_path, tokenizer=False), kv_cache_dtype="fp8", max_num_seqs=2)
    assert {pool.kind: pool.kv_cache_dtype for pool in llm.config.pools} == {"full": "fp8", "cross": "fp8"}
    assert_same_rounded_answer("fp8", llm.generate(random_prompts(19, 6), greedy()), seq2seq_logprobs, model)
    assert_takes_the_planned_bytes(llm)


@pytest.mark.redundant
@pytest.mark.parametrize("proposer", ["ngram", "model"])
def test_rejected_drafts_leave_nothing_behind(tiny, proposer, tmp_path):
    if proposer == "model":
        proposer = make_checkpoint(tmp_path, seed=1, num_hidden_layers=1, head_dim=8)
    llm = engine(tiny, **INT8, speculation=proposer)
    completions = llm.generate(random_prompts(9, 5), greedy(25, logit_bias=dict.fromkeys(range(3), 9.0)))
    assert 0 < llm.stats().accepted_drafts < llm.stats().drafts
    assert all(runner.allocate().pages[0].dtype == np.int8 for runner in llm._core.runner.parts)
    judge(tiny, completions)
    assert_takes_the_planned_bytes(llm)


@pytest.mark.redundant
@pytest.mark.usual_code
@pytest.mark.parametrize(("name", "dtype"), [("int8", "float32"), ("fp8", "bfloat16")])
def test_deterministic_engines_and_trainers_give_the_same_bits(tiny, name, dtype):
    fields, (prompt,) = {"kv_cache_dtype": name, "dtype": dtype, "page_size": 4}, random_prompts(54)
    llm = engine(tiny, **TIGHT | {"num_pages": 36, "max_num_seqs": 4}, host_pages=64, deterministic=True, **fields)
    found = repeat([llm], prompt, [mirjax.SamplingParams(max_tokens=20, seed=n, ignore_eos=True) for n in (1, 2)], 20)
    assert found.variants == [1, 1] and all(found.met[event] for event in ("preempted", "device", "host", "chunked"))
    completion = found.completions[0][0]
    trainer = mirjax.load_model(tiny, deterministic=True, config=fields, progress=False)
    assert trainer.logprobs(np.array([prompt + completion.token_ids]))[0, -20:].tolist() == completion.logprobs
    if dtype == "float32":
        judge(tiny, [completion], name)


@pytest.mark.parametrize("name", KV_CACHE_DTYPES)
def test_the_pool_holds_at_least_185_percent_of_the_tokens_of_16_bits(name):
    def pages(**fields):
        config = mirjax.EngineConfig(dtype="bfloat16", cache_bytes=2**30, **fields)
        return blueprint(
            Settings(SMOLLM2_360M), config, Placement(tuple(jax.devices("cpu")[:1])), free=2**34
        ).config.num_pages

    assert pages() == 2**30 // (16 * 32 * 5 * 2 * 64 * 2)
    assert 1.85 <= pages(kv_cache_dtype=name) / pages() < 2


def test_the_advice_for_a_pool_that_does_not_fit_names_it():
    config = mirjax.EngineConfig(dtype="bfloat16", num_pages=2**14)
    with pytest.raises(mirjax.OutOfMemoryError, match="or set kv_cache_dtype='int8'"):
        blueprint(Settings(SMOLLM2_360M), config, Placement(tuple(jax.devices("cpu")[:1])), free=9 * 2**30)


def test_the_simulator_stores_and_reads_fewer_bytes():
    model, config = MODELS["llama-3.1-8b"], mirjax.EngineConfig()
    wide, narrow = (lay_out(model, config.replace(kv_cache_dtype=name), "h100", None) for name in ("auto", "fp8"))
    assert narrow.config.num_pages / wide.config.num_pages == pytest.approx(32 / 17, rel=1e-3)
    idle = Step(*[0] * len(Step._fields))
    reads = [each.cost.seconds(idle._replace(read_tokens=10**6)) - each.cost.seconds(idle) for each in (wide, narrow)]
    assert reads[0] / reads[1] == pytest.approx(32 / 17)
    with pytest.raises(mirjax.InvalidArgumentError, match=r"has int8 pages .* has fp8 pages .* kv_cache_dtype"):
        lay_out_prefill(model, config, narrow, "h100", None, {"kv_cache_dtype": "int8"})


@dataclasses.dataclass(frozen=True)
class Forgetful:
    def init(self, spec):
        return ()

    def attend(self, state, q, k, v, context):
        return q, state


def test_what_has_no_kv_cache_is_refused(tiny, tmp_path):
    with pytest.raises(mirjax.InvalidArgumentError, match=r"kv_cache_dtype must be .*int8"):
        mirjax.EngineConfig(kv_cache_dtype="int4")
    with pytest.raises(mirjax.InvalidArgumentError, match=r"attention of your own .* leave out kv_cache_dtype"):
        engine(tiny, **INT8, attention=Forgetful())
    with pytest.raises(mirjax.InvalidArgumentError, match="an encoder has no KV cache; leave out kv_cache_dtype"):
        engine(make_bert_checkpoint(tmp_path), **INT8)
