"""T5 and Flan-T5 give transformers' answer on every path."""

import numpy as np
import pytest

import mirjax
from mirjax.types.errors import ErrorCode
from support.encoder_checkpoints import assert_same_answer_seq2seq, make_t5_checkpoint, seq2seq_logprobs
from support.engines import assert_idle, engine, greedy, random_prompts, run_by_hand

SIZES = {"num_pages": 12, "encoder_pages": 32, "max_num_seqs": 2, "decode_headroom": 0, "admission_reserve": 0}
SIZES |= {"max_model_len": 64}
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("t5")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_t5_checkpoint(tmp_path_factory.mktemp("t5"), gated=True)


@pytest.fixture
def llm(model):
    with engine(model, **SIZES) as llm:
        yield llm
        assert_idle(llm)


def test_requests_join_a_running_batch_and_each_source_is_encoded_once_and_whole(model, llm):
    sources = random_prompts(9, 50, 1, 20)
    handles = [llm.submit(source, greedy(count)) for source, count in zip(sources, (20, 3, 9, 5), strict=True)]
    plans = [llm.step() for _ in range(30)]
    assert any({bool(span.encodes) for span in plan.spans} == {True, False} for plan in plans)
    completions = [handle.result() for handle in handles]
    assert [each.prompt_token_ids for each in completions] == sources
    assert (llm.stats().encodings, llm.stats().encoded_rows) == (4, 80)
    assert_same_answer_seq2seq(model, completions)


@pytest.mark.parametrize("preemption", ["whole", "partial"])
def test_preempted(model, preemption):
    llm = engine(model, **SIZES, preemption=preemption)
    completions = llm.generate(random_prompts(7, 12), greedy(40))
    assert completions[1].preemptions and llm.stats().encodings == 2
    assert_same_answer_seq2seq(model, completions)
    assert_idle(llm)


def test_samples_of_one_source_share_its_encoding_and_other_sources_share_nothing(model, llm):
    one, other = random_prompts(12, 12)
    samples = llm.generate(one, mirjax.SamplingParams(n=3, max_tokens=6, ignore_eos=True))
    assert llm.stats().encodings == 1
    assert_same_answer_seq2seq(model, samples, greedy=False)
    target = random_prompts(10, seed=3)[0]
    for source in (one, other, [*one[:-1], 7], one):
        (score,) = llm.score(source, target)
        wanted = seq2seq_logprobs(model, source, target)[np.arange(10), target]
        np.testing.assert_allclose(score.token_logprobs, wanted, atol=1e-4, rtol=0)
    assert llm.stats().encodings == 3


def test_what_cannot_run_fails_alone(model, llm):
    long, fine = random_prompts(65, 64)
    params = [greedy(2), greedy(2), greedy(2, prompt_logprobs=True), greedy(2)]
    completions = llm.generate([long, [], [1], fine], params)
    codes = [ErrorCode.TOO_LONG_FOR_MODEL, ErrorCode.INVALID_PROMPT, ErrorCode.INVALID_PARAMS, None]
    assert [each.error_code for each in completions] == codes and "slide" not in completions[0].error
    with pytest.raises(mirjax.InvalidArgumentError, match="cannot embed"):
        llm.embed([1])


@pytest.mark.real_model
@pytest.mark.parametrize("name", ["google/flan-t5-small", "google-t5/t5-small"])
@pytest.mark.redundant
def test_published_checkpoints_alone_batched_and_preempted(name):
    llm = engine(name, **SIZES | {"num_pages": 8}, scan_layers=True)
    texts = ["translate English to German: The house is wonderful.", "translate English to French: How old are you?"]
    alone = llm.generate(texts[0], mirjax.SamplingParams(temperature=0, max_tokens=20))
    together, plans = run_by_hand(llm, texts, greedy(28))
    assert alone[0].text.startswith("Das Haus ist") and alone[0].finish_reason == "stop"
    assert together[1].preemptions and any(len(plan.spans) == 2 for plan in plans)
    assert_same_answer_seq2seq(name, alone + together)
