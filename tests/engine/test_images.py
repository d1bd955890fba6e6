"""Models that see images give transformers' answer on every path. A page is 4 tokens, and a step 32."""

import numpy as np
import pytest

import mirjax
from mirjax.types.errors import ErrorCode
from support.checkpoints import make_vision_checkpoint
from support.engines import assert_idle, engine, greedy, random_prompts, run_by_hand
from support.image_oracle import REAL_VISION_MODEL, assert_same_answer_with_images
from support.images import asking, file_of, picture

pytestmark = pytest.mark.slow
SIZES = {
    "num_pages": 48,
    "state_slots": 16,
    "encoder_pages": 40,
    "max_num_seqs": 2,
    "decode_headroom": 0,
    "admission_reserve": 0,
}
CAT, DOG, TALL, WIDE = picture(40, 60, 0), picture(40, 60, 1), picture(60, 28, 2), picture(48, 84, 3)


@pytest.fixture(
    scope="module", params=[pytest.param(n, marks=pytest.mark.xdist_group(f"see {n}")) for n in ("qwen3.5", "smolvlm")]
)
def model(request, tmp_path_factory):
    return make_vision_checkpoint(tmp_path_factory.mktemp("model"), request.param)


@pytest.fixture
def llm(model):
    with engine(model, **SIZES) as llm:
        yield llm
        assert_idle(llm)


def ends_inside_an_image(span):
    end = span.start + span.length
    return any(each.start < end < each.start + each.length for each in span.state.request.encodings)


def test_cold_and_chunked_with_one_image_and_with_two(model, llm):
    asked = [asking("What?", CAT), asking("Which is it?", TALL, DOG)]
    completions = llm.chat(asked, greedy(6))
    # Beside a decode, this policy cuts prompts into chunks of four.
    chunked, plans = run_by_hand(engine(model, **SIZES, policy="latency"), [[1], asked[1]], greedy(40))
    assert any(ends_inside_an_image(span) for plan in plans for span in plan.spans)
    assert_same_answer_with_images(model, completions + chunked, [[CAT], [TALL, DOG], [], [TALL, DOG]])


def test_images_and_text_share_steps_and_none_is_preempted(model, llm):
    long, short = random_prompts(70, 3)
    completions, plans = run_by_hand(llm, [short, asking("What?", CAT), long], greedy(20, repetition_penalty=1.2))
    assert any(len(plan.spans) == 2 and any(span.encodes for span in plan.spans) for plan in plans)
    assert not llm.stats().preemptions
    assert_same_answer_with_images(model, completions, [[], [CAT], []], greedy=False)


def test_a_second_question_skips_the_encoder_and_another_image_of_that_size_hits_only_before_it(model, llm):
    def ask(text, image):
        before = llm.stats().encodings
        parts = [{"type": "text", "text": "Look here:"}, *asking(text, image)[0]["content"]]
        return llm.chat([{"role": "user", "content": parts}], greedy(3))[0], llm.stats().encodings - before

    asked = [("What?", CAT), ("Where is it?", CAT), ("Why so?", file_of(CAT, "PNG")), ("What?", DOG), ("What?", TALL)]
    (first, second, third, other, fourth), encoded = zip(*(ask(*each) for each in asked), strict=True)
    image = np.flatnonzero(np.array(first.prompt_token_ids) == llm._frontend._images.token)
    assert encoded[0] == encoded[3] > 0 == encoded[1] == encoded[2]
    assert first.prompt_token_ids == other.prompt_token_ids and other.cached_tokens <= image[0]
    assert second.cached_tokens > image[-1] - 4 and other.cached_tokens > image[0] - 4 > 0
    assert_same_answer_with_images(model, [first, second, third, other, fourth], [[CAT]] * 3 + [[DOG], [TALL]])


def test_adding_an_image_keeps_the_hits_before_it(model, llm):
    params = greedy(5, logit_bias={llm._frontend._images.token: -np.inf})
    first = llm.chat(asking("What?", CAT), params)[0]
    history, encoded = first.prompt_token_ids + first.token_ids, llm.stats().encodings
    more = llm.tokenizer.encode(f" And {llm._frontend._images.placeholder(llm.tokenizer)}?", add_special_tokens=False)
    second = llm.generate(mirjax.Prompt(token_ids=history + more, images=[CAT, DOG]), params)[0]
    assert second.cached_tokens >= len(history) - 4 and llm.stats().encodings == 2 * encoded
    assert_same_answer_with_images(model, [first, second], [[CAT], [CAT, DOG]], greedy=False)


@pytest.mark.parametrize("preemption", ["whole", "partial"])
def test_preempted_in_the_middle_of_an_image(model, preemption):
    llm = engine(model, **SIZES, preemption=preemption, policy="latency")
    probe = llm.chat(asking("What?", WIDE), greedy(1))[0].prompt_token_ids
    llm.clear_cache()
    # The older request fills the rest of the pool, and so takes a page from the other after four tokens.
    older = llm.submit(random_prompts(4 * (48 - -(-len(probe) // 4)) - 4)[0], greedy(12))
    while not llm.state.counters.generated_tokens:
        llm.step()
    seeing, last = llm.submit(asking("What?", WIDE), greedy(3)), None
    while not llm.stats().preemptions and not seeing.done():
        last = next((span for span in llm.step().spans if span.state.id == seeing.ids[0]), last)
    images = last.state.request.encodings
    assert images[0].start < last.start + last.length < images[-1].start + images[-1].length
    assert_same_answer_with_images(model, [older.result(), seeing.result()], [[], [WIDE]])
    assert seeing.result().preemptions == 1
    assert_idle(llm)


def test_a_bad_image_fails_its_request_alone(model, llm):
    bad = [asking("?", file_of(CAT, "PNG")[:60]), asking("?", *[picture(40, 60, seed) for seed in range(11)])]
    damaged, many, good = llm.chat([*bad, asking("What?", CAT)], greedy(2))
    assert damaged.error_code == ErrorCode.INVALID_PROMPT and "damaged" in damaged.error
    assert many.error_code in (ErrorCode.TOO_LARGE_FOR_POOL, ErrorCode.TOO_LONG_FOR_MODEL)
    assert_same_answer_with_images(model, [good], [[CAT]])


def test_new_sizes_of_image_seldom_compile(llm):
    sizes = [(height, width) for height in range(30, 60, 6) for width in (33, 41, 50, 58)]
    llm.chat(asking("?", CAT), greedy(2))
    before = llm.stats().compilations
    completions = llm.chat([asking("?", picture(*size, 0)) for size in sizes], greedy(1))
    assert not any(each.error for each in completions) and len({len(each.prompt_token_ids) for each in completions}) > 1
    assert llm.stats().compilations - before <= 4


@pytest.mark.real_model
@pytest.mark.redundant
def test_the_real_smolvlm_cold_chunked_batched_cached_and_preempted():
    options = {"size": {"longest_edge": 512}}
    sizes = {"page_size": 16, "num_pages": 11, "max_num_seqs": 2, "decode_headroom": 0, "admission_reserve": 0}
    llm = engine(REAL_VISION_MODEL, **sizes, image_options=options, scan_layers=True, max_model_len=512)
    image, text = picture(300, 400, 0), [{"role": "user", "content": "Name three colours."}]
    together, plans = run_by_hand(llm, [text, asking("Describe this image.", image)], greedy(56))
    assert any(ends_inside_an_image(span) for plan in plans for span in plan.spans)
    assert any(len(plan.spans) == 2 and any(span.encodes for span in plan.spans) for plan in plans)
    again = llm.chat(asking("What colours are there?", image), greedy(4))[0]
    assert together[1].preemptions and again.cached_tokens > 64 and llm.stats().encodings == 1
    assert_same_answer_with_images(REAL_VISION_MODEL, [*together, again], [[], [image], [image]], image_options=options)
    assert_idle(llm)
