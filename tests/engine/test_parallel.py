"""Tensor, expert and data parallelism give transformers' answer, as one device does. A page is 4 tokens."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import mirjax
from mirjax.config.parallel import Split
from mirjax.engine.placing import divide
from mirjax.models import Settings, empty_model
from support.checkpoints import GPT_OSS_20B, HYBRID_FAMILIES, WINDOW_FAMILIES, make_checkpoint, make_vision_checkpoint
from support.encoder_checkpoints import (
    assert_same_answer_seq2seq,
    encoder_hidden,
    make_bert_checkpoint,
    make_t5_checkpoint,
)
from support.engines import assert_idle, engine, greedy, random_prompts, tokens_of
from support.image_oracle import assert_same_answer_with_images
from support.images import asking, picture
from support.marks import redundant
from support.oracle import assert_same_answer, sequence_logprobs

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("on_cpus")]
# One request on each replica at a time, so that an engine compiles only two steps.
SIZES = {"num_pages": 36, "max_num_seqs": 1, "host_pages": 40, "scan_layers": True}
EIGHT_EXPERTS = {"num_local_experts": 8, "num_experts": 8}


def split(model, tensor=None, experts=None, data=None, **fields):
    sizes = {"tensor_parallel_size": tensor, "expert_parallel_size": experts, "data_parallel_size": data}
    return engine(model, **SIZES | sizes | fields)


def devices_of(llm):
    return llm._core.runner.parts[0].placement.devices


def run_every_path(llm):
    """Chunks beside decodes, an idle replica, penalties, and a hit in the host tier."""
    prompts = random_prompts(43, 5, 18)
    first = llm.generate(prompts, [greedy(6), greedy(14), greedy(3, presence_penalty=1e-9)])
    llm.offload_cache()
    again = llm.generate(prompts[0], greedy(4))
    assert again[0].cache_source == "host" and again[0].cached_tokens >= 40
    assert_idle(llm)
    return first + again


@pytest.mark.parametrize(("tensor", "data"), [redundant(8, 1), redundant(1, 4), (4, 2)])
def test_dense(tmp_path, tensor, data):
    model = make_checkpoint(tmp_path, tokenizer=False, num_attention_heads=8)
    llm = split(model, tensor, data=data)
    assert len(devices_of(llm)) == tensor * data
    assert_same_answer(model, run_every_path(llm))
    assert sum(bool(llm.stats(replica).computed_tokens) for replica in range(data)) == min(data, 3)


@pytest.mark.parametrize(
    ("family", "tensor", "experts", "data"),
    [
        ("gpt-oss", 4, 2, 1),
        redundant("gpt-oss", 2, 8, 4),
        redundant("qwen3-next", 4, 1, 2),
        redundant("qwen3-next", None, 4, 2),
    ],
)
def test_experts_windows_and_recurrent_state(tmp_path, family, tensor, experts, data):
    name, settings = (WINDOW_FAMILIES | HYBRID_FAMILIES)[family]
    settings = settings | {key: count for key, count in EIGHT_EXPERTS.items() if key in settings}
    model = make_checkpoint(tmp_path, name, tokenizer=False, **settings)
    llm = split(model, tensor, experts, data)
    assert len(devices_of(llm)) == (tensor or 2) * data
    assert_same_answer(model, run_every_path(llm))


@pytest.mark.parametrize(("family", "tensor", "data"), [redundant("qwen3.5", 4, 1), ("smolvlm", 2, 4)])
def test_images(tmp_path, family, tensor, data):
    model, images = make_vision_checkpoint(tmp_path, family), [[picture(40, 60, 0)], [picture(60, 28, 2)]]
    llm = split(model, tensor, data=data, num_pages=48, encoder_pages=40)
    completions = llm.chat([asking("What?", *own) for own in images], greedy(4))
    assert_same_answer_with_images(model, completions, images)
    assert_idle(llm)


@pytest.mark.parametrize(("tensor", "data"), [redundant(4, 1), (2, 4)])
def test_t5(tmp_path, tensor, data):
    model = make_t5_checkpoint(tmp_path, gated=True, tokenizer=False, num_heads=4)
    llm = split(model, tensor, data=data, max_model_len=64, encoder_pages=32)
    assert_same_answer_seq2seq(model, llm.generate(random_prompts(9, 50, 20), greedy(5)))
    assert_idle(llm)


def test_an_encoder(tmp_path):
    model, prompts = make_bert_checkpoint(tmp_path, tokenizer=False), random_prompts(5, 9, 20)
    vectors = split(model, 2, data=2).embed(prompts, pooling="mean", normalize=False)
    np.testing.assert_allclose(vectors, [encoder_hidden(model, each).mean(0) for each in prompts], atol=1e-4, rtol=0)


@pytest.mark.xdist_group("two by two")
class TestTwoByTwo:
    @pytest.fixture
    def mesh(self):
        """A trainer's, with its replicas on the last axis."""
        return Mesh(np.array(jax.devices("cpu")[4:]).reshape(2, 2), ("model", "data"))

    def test_a_callers_mesh_is_used_and_each_device_holds_its_share(self, tiny, mesh):
        llm, alone = split(tiny, mesh=mesh), split(tiny)
        assert [device.id for device in devices_of(llm)] == [4, 6, 5, 7]
        assert (llm.config.tensor_parallel_size, llm.config.data_parallel_size) == (2, 2)
        for held in (lambda runner: runner.weights.arrays, lambda runner: runner.allocate().pages):
            whole = sum(array.nbytes for array in held(alone._core.runner))
            shards = [shard for array in held(llm._core.runner) for shard in array.addressable_shards]
            for device in mesh.devices.flat:
                assert 0.5 <= sum(each.data.nbytes for each in shards if each.device == device) / whole < 0.55

    def test_samples_scores_and_grammars_are_those_of_one_device(self, tiny, llm, mesh):
        params = mirjax.SamplingParams(max_tokens=9, seed=3, n=2, top_k=40, repetition_penalty=1.3, top_logprobs=2)
        params = [params, mirjax.SamplingParams(seed=1, regex="[a-f]{6}", return_logits=True)]
        wide, prompts = split(tiny, mesh=mesh), random_prompts(7, 21)
        ours, theirs = (each.generate(prompts, params) for each in (wide, llm))
        assert tokens_of(ours) == tokens_of(theirs)
        assert [list(top) for top in ours[1].top_logprobs] == [list(top) for top in theirs[1].top_logprobs]
        np.testing.assert_allclose(ours[2].logits, theirs[2].logits, atol=1e-4)
        for prompt, score in zip(prompts, wide.score([p[:1] for p in prompts], [p[1:] for p in prompts]), strict=True):
            wanted = sequence_logprobs(tiny, prompt)[np.arange(len(prompt) - 1), prompt[1:]]
            np.testing.assert_allclose(score.token_logprobs, wanted, atol=1e-4, rtol=0)

    def test_a_conversation_stays_on_its_replica_and_each_has_a_state(self, tiny, mesh):
        llm, histories = split(tiny, mesh=mesh, routing="round_robin"), dict(zip("abc", [[]] * 3, strict=True))
        for turn in range(3):
            said = dict(zip(histories, random_prompts(9, 9, 9, seed=turn), strict=True))
            prompts = [mirjax.Prompt(token_ids=histories[key] + said[key], context_key=key) for key in histories]
            answers = llm.generate(prompts, greedy(3))
            assert [each.cache_source for each in answers] == ["conversation" if turn else None] * 3
            histories = {key: c.prompt_token_ids + c.token_ids for key, c in zip(histories, answers, strict=True)}
        assert [state.counters.completed for state in llm.state] == [6, 3] and llm.stats().completed == 9
        assert [plan.has_work for plan in llm.step()] == [False, False]

    def test_a_draft_model_is_split_with_its_target(self, tiny, mesh):
        llm = split(tiny, mesh=mesh, speculation=tiny)
        assert_same_answer(tiny, llm.generate(random_prompts(5, 40, 12), greedy(9)))
        assert llm.stats().accepted_drafts == llm.stats().drafts > 0


@pytest.mark.parametrize(
    ("fields", "devices", "wanted"),
    [
        ({"tensor_parallel_size": 4, "expert_parallel_size": 4}, None, Split(1, 4, 4, 4)),
        ({"expert_parallel_size": 8}, None, Split(1, 8, 8, 8)),
        ({"expert_parallel_size": 8, "data_parallel_size": 4}, None, Split(4, 2, 2, 8)),
        ({"tensor_parallel_size": 2, "expert_parallel_size": 4}, None, Split(1, 4, 2, 4)),
        ({"data_parallel_size": 2}, 16, Split(2, 8, 8, 1)),
    ],
)
def test_experts_are_dealt_over_the_devices_that_there_are_before_more_are_taken(fields, devices, wanted):
    assert divide(mirjax.EngineConfig(**fields), [empty_model(Settings(GPT_OSS_20B))], devices) == wanted


def test_a_size_that_does_not_divide_gets_those_that_do(tiny):
    three = Mesh(np.array(jax.devices("cpu")[:3]), ("model",))
    for fields, message in [
        ({"tensor": 3}, "tensor_parallel_size=3 does not divide this model's heads; use 1, 2 or 4"),
        ({"experts": 2}, "expert_parallel_size=2 needs experts; use 1"),
        ({"tensor": 4, "data": 4}, "need 16 devices, but JAX has 8"),
        ({"mesh": three}, "heads divide among 1, 2 or 4"),
        ({"mesh": three, "data": 2}, "data_parallel_size=2 does not divide the mesh's 3 devices; use 1 or 3"),
        ({"mesh": "2x2"}, "mesh must be a jax.sharding.Mesh"),
    ]:
        with pytest.raises(mirjax.InvalidArgumentError, match=message):
            split(tiny, **fields)
    with pytest.raises(mirjax.InvalidArgumentError, match=r"=3 does not divide its experts; use 1, 2, 4, 8, 16 or 32"):
        divide(mirjax.EngineConfig(expert_parallel_size=3), [empty_model(Settings(GPT_OSS_20B))])
