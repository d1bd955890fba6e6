"""What a random run may do to a `Machine`. Hypothesis and the stress script draw from these same tables.

Each argument has a list of choices. The first is the plainest, since hypothesis shrinks towards it.
"""

import contextlib
import itertools
import math
import random

from mirjax.config import POLICIES
from mirjax.kv_cache.specs import CrossSpec, FeatureSpec, RecurrentSpec
from mirjax.scheduler import Policy
from mirjax.types.request import Reading, Role
from support.machine import Machine, make_config
from support.machine_device import CRASH_TOKEN, NAN_TOKEN, VOCAB
from support.machine_pair import Pair
from support.machine_views import encoding


class Hostile(Policy):
    """Pure, and as unhelpful as it can be: newest first, some twice and some never, and budgets out of range."""

    overtakes = 1000

    def rank(self, request):
        return -request.id

    def order_admission(self, waiting, prefill_tokens):
        return [state for state in waiting if state.id % 3 for _ in range(2)]

    def order_victims(self, requests):
        return sorted(requests, key=lambda state: state.id)[:2]

    def split_budget(self, budget, decode, prefill):
        return [(0, 0), (-5, 10**9), (10**9, -5), (10**9, 10**9)][(decode + prefill) % 4]

    def __repr__(self):
        return "Hostile()"


def hostile_eviction(page):
    """Heads before tails, the newest and most used first, with many ties and both infinities."""
    return [-page.last_used, page.depth, -page.reuses, math.inf, -math.inf][(page.last_used + page.depth) % 5]


ALL_POLICIES = [*POLICIES, Hostile()]
# Episodes take these in turn.
EVICTIONS = ["lru", hostile_eviction, "lru", "lfu"]

STATE, IMAGES, CROSS = RecurrentSpec(1, 1, 1, 1, 1, 1), FeatureSpec(1), CrossSpec(1, 1, 1, 1)
# Each layer's window, with None for a full layer.
MODELS = {
    "full": {},
    "alternating": {"layers": (None, 4)},
    "two window layers": {"layers": (None, 3, 3)},
    "two windows": {"layers": (None, 1, 6)},
    "windows alone": {"layers": (5,)},
    "sliding": {"context_overflow": "slide", "max_model_len": 6, "keep_tokens": 2},
    "many kept tokens": {"context_overflow": "slide", "max_model_len": 12, "keep_tokens": 9},
    "sliding with a window": {"context_overflow": "slide", "max_model_len": 5, "keep_tokens": 1, "layers": (None, 2)},
    "recurrent": {"others": (STATE,)},
    "images": {"others": (IMAGES,)},
    "recurrent with images": {"others": (STATE, IMAGES)},
    "sliding with images": {"context_overflow": "slide", "max_model_len": 6, "keep_tokens": 2, "others": (IMAGES,)},
    "encoder-decoder": {"others": (CROSS,)},
}

CONFIG = {
    "page_size": [4, 1, 2, 3, 4, 8],
    "num_pages": [8, 1, 3, 5, 6, 8, 10, 12, 12, 20],
    "host_pages": [0, 2, 8, 16],
    "max_cached_pages": [None, None, None, 0, 2],
    "max_model_len": [48, 48, 20],
    "max_num_seqs": [4, 1, 2, 3, 8],
    "max_num_batched_tokens": [32, 1, 3, 7, 16],
    "max_waiting": [None, None, None, 3],
    "max_conversations": [4, 1, 2],
    "preemption": ["whole", "partial", "off", "whole", "partial"],
    "admission_reserve": [0.0, 0.05, 0.3, 1.0, 0.0],
    "decode_headroom": [0, 0, 2, 16],
    "decode_steps": [1, 3, 8],
    "starvation_limit": [64, 1, 3],
    "enable_prefix_caching": [True, True, True, False],
    "enable_conversations": [True, True, True, False],
    "enable_chunked_prefill": [True, True, True, False],
    "model": ["full", "full", "full", *MODELS],
    "window_pages": [None, None, 1, 6],
    "max_checkpoints": [None, None, None, 0, 1],
    "state_slots": [8, 1, 2, 3, 5, 16],
    "encoder_pages": [12, 2, 4, 6],
    "speculation": [None, None, "ngram"],
    "draft_tokens": [3, 1, 9],
    "max_loras": [1, 2],
}


def machine_for(paths, model, window_pages, **fields):
    """`window_pages` counts from the fewest with which a window can slide."""
    fields |= MODELS[model]
    pools = make_config(**fields | {"num_pages": 1000}).pools
    fewest = [pool.checkpoint_pages + 1 for pool in pools if pool.window]
    if "context_overflow" in fields:
        fields["num_pages"] += fewest[0] - 1
    if fewest and (window_pages or "context_overflow" in fields):
        fields["window_pages"] = max(fewest) + (window_pages or 12) - 1
    return Machine(paths, **fields)


_TAILS = [(), (1,), (2, 0), (3, 3, 1), (4, 2, 0, 1, 2), (0,), (1, 4), (2,)] * 2 + [(NAN_TOKEN, 1), (CRASH_TOKEN,)]


def arrive(machine, stem, length, tail, n, context_key, follows, pictures, ending, **fields):
    """`n` equal prompts: the start of one of a few stems, or all of an earlier request, and then a tail.

    Where the model has an encoder, it reads those of `pictures` that fit, or the first of them as its source.
    """
    kind, encodings = machine.config.pools[-1].kind, ()
    prompt = [(position * position + stem * (position > 2 * stem)) % VOCAB for position in range(length)]
    earlier = [each for each in machine.requests[-8:] if each.context_key == context_key]
    if follows and earlier:
        prompt = earlier[-1].prompt.tolist() + machine.outputs[earlier[-1].id]
        encodings = earlier[-1].encodings
    elif kind == "features":
        encodings = tuple(encoding(*each) for each in pictures if each[1] + each[2] <= length)
    elif kind == "cross":
        name, _, size, _ = (*pictures, ("d", 0, 2, 0))[0]
        prompt, encodings = prompt[:2], (encoding(name, None, size, size),)
    size = len(prompt) + len(tail)
    if ending != "sample":
        reading = Reading(size // 2, size - 1) if ending == "score" else Reading(0, size, pooled=True)
        fields |= {"reading": reading, "samples": False, "causal": ending != "encode"}
    for seed in range(n):
        machine.submit([*prompt, *tail], seed=seed, context_key=context_key, encodings=encodings, **fields)


def fork(machine, which, at, n, max_new_tokens):
    """Forks a request that is in the state or, with a negative `which`, one of the latest, which may have ended."""
    ids = sorted(machine.state.requests.keys()) if which >= 0 else range(len(machine.requests))
    if ids := [each for each in ids if machine.requests[each].samples and len(machine.requests[each].prompt)]:
        for seed in range(n):
            machine.fork(ids[which % len(ids)], at, max_new_tokens, seed)


def step(machine, count, overlap):
    for _ in range(count):
        machine.step(overlap)
        if not machine.state.requests:
            break


def falter(machine, count, fail, most):
    """Steps that throw, or that give fewer tokens than were planned."""
    for _ in range(count):
        machine.short_of_memory = most == 2
        machine.step(overlap=True, fail=fail, most=most)


def cancel(machine, which):
    """One request that is in the state, one that may have ended, or all."""
    live = sorted(machine.state.requests.keys())
    if which == "all":
        machine.cancel()
    elif which == "first":
        machine.cancel(range(len(machine.requests))[:1])
    else:
        machine.cancel(itertools.islice(itertools.cycle(live), which, which + 1))


def edit_cache(machine, call):
    machine.edit_cache(*call)


def reweight(machine):
    machine.reweight()


def arrive_to_hand_over(pair, **fields):
    arrive(pair.decode, role=Role.DECODE, **fields)


def step_both(pair, count, overlap, pages):
    for _ in range(count):
        pair.step(overlap, pages)
        if not pair.decode.state.requests:
            break


ACTIONS = {
    arrive: {
        "stem": [0, 1, 2, 3],
        "length": [4, 0, 1, 2, 3, 6, 8, 9, 12, 16, 21],
        "tail": _TAILS,
        "n": [1, 1, 2, 3],
        "context_key": [None, None, None, "a", "b", "c"],
        "follows": [False, False, True],
        # A name, a start, a length and the encoder's rows.
        "pictures": [
            (),
            (("a", 1, 3, 2),),
            (("b", 1, 3, 2),),
            (("a", 1, 3, 2), ("c", 5, 6, 20)),
            (("c", 0, 6, 20), ("a", 6, 3, 2), ("a", 9, 3, 2)),
        ],
        "ending": ["sample"] * 9 + ["score", "embed", "encode"],
        "max_tokens": [4, 1, 2, 9, 14, 14, 20, None],
        "priority": [0, 1, -1],
        "timeout": [None] * 8 + [0, 3, 10],
        "stop_tokens": [(), (), (), (3,)],
        "stop_string": [None, None, (1, 2), (0, 0)],
        "nan_after": [None] * 16 + [0, 3],
        "return_logits": [False] * 7 + [True],
        "prompt_logprobs": [False] * 7 + [True],
        "lora": [None] * 5 + ["x", "y", "z"],
        # A position and a value.
        "patch": [None] * 6 + [(2, 1), (5, 1), (5, 2), (10, 1)],
    },
    fork: {"which": [0, 1, 2, -1, -3], "at": [None, None, 0, 1, 3], "n": [1, 2], "max_new_tokens": [4, 1, 9]},
    step: {"count": [1, 2, 4, 8], "overlap": [False, True]},
    falter: {"count": [1, 1, 3], "fail": [False, False, True], "most": [1, 0, 2]},
    cancel: {"which": [0, 1, 2, 3, 5, "first", "all"]},
    edit_cache: {
        "call": [("offload",), ("offload",), ("clear",), ("release_conversation", "a"), ("release_conversation",)]
    },
    reweight: {},
}

PAIR_ACTIONS = {
    arrive_to_hand_over: ACTIONS[arrive],
    step_both: ACTIONS[step] | {"pages": [None, None, 0, 1, 2]},
    Pair.relay: {"pages": [None, 0, 1], "tell": [True, False]},
    Pair.sever: {},
}

# The paths that a long enough run must take, by their names in `Machine.paths`.
PATHS = (
    *("stop", "length", "cancelled", "timed_out", "not_finite", "device_failure", "queue_full", "invalid_prompt"),
    *("too_long_for_model", "too_long_for_step", "too_large_for_pool"),
    *("whole_preemption", "partial_preemption", "resume_from_kept_pages", "preemption_put_off", "forced_admission"),
    *("device_hit", "host_hit", "conversation_hit", "copy_on_write", "to_host", "from_host", "blocked_turn"),
    *("chunk", "multi_step_decode", "overlap", "void_span", "cut_by_stop_string", "isolation", "limited_step"),
    *("checkpoint", "replay", "read_only_span", "window_to_host", "window_from_host", "past_the_context"),
    *("jump", "state_checkpoint", "recurrent_to_host", "recurrent_from_host", "lost_state"),
    "past_a_planned_checkpoint",
    *("encoding", "chunk_in_an_image", "features_hit", "cross_hit", "accepted_draft", "rejected_draft", "reading"),
    *("waits_for_a_lora", "preempted_for_a_lora", "kept_through_an_update", "recomputed_on_new_weights"),
    *("fork_within_a_page", "fork_of_an_ended_request", "patch_after_a_hit"),
)
PAIR_PATHS = (
    *("handover", "skipped_pages", "handover_after_replay", "half_copied", "severed", "failed_step_in_handover"),
    *("left_while_receiving", "gave_up_receiving"),
    *("remote_pulled", "remote_cancelled", "remote_timed_out", "remote_device_failure"),
)

_WEIGHTS = {arrive: 6, fork: 1.5, step: 12, falter: 1, cancel: 1, edit_cache: 1, reweight: 0.5}
_PAIR_WEIGHTS = {arrive_to_hand_over: 10, step_both: 24, Pair.relay: 3, Pair.sever: 1}
_PAIR_WEIGHTS |= {arrive: 3, step: 4, falter: 3, cancel: 3, edit_cache: 2}


def draw(rng, choices):
    return {name: rng.choice(values) for name, values in choices.items()}


def run_episode(seed, length, paths, **fixed):
    """Takes `length` random actions under a random config, and then lets every request end."""
    rng = random.Random(seed)
    fields = draw(rng, CONFIG | {"policy": ALL_POLICIES}) | {"eviction": EVICTIONS[seed % len(EVICTIONS)]} | fixed
    machine = machine_for(paths, **fields)
    with _repeatable(fields, f"--seed={seed} --actions={length}"):
        for action in rng.choices(list(_WEIGHTS), list(_WEIGHTS.values()), k=length):
            action(machine, **draw(rng, ACTIONS[action]))
        machine.drain(overlap=rng.random() < 0.5)


def run_pair_episode(seed, length, paths, **fixed):
    """The same for two machines, which agree only on the model and the size of a page."""
    rng = random.Random(seed)
    choices = CONFIG | {"policy": ALL_POLICIES, "peer_timeout_s": [300, 300, 12, 3]}
    # In a smaller pool, most prompts are refused on one side or the other.
    choices["num_pages"] = [5, 8, 12, 12, 20, 30]
    ours, theirs = (draw(rng, choices) | {"eviction": EVICTIONS[(seed + side) % len(EVICTIONS)]} for side in (0, 1))
    ours |= fixed
    theirs |= {name: ours[name] for name in ("model", "page_size")} | fixed
    pair = Pair(machine_for(paths, **ours), machine_for(paths, **theirs))
    with _repeatable((ours, theirs), f"--pair --seed={seed} --actions={length}"):
        for action in rng.choices(list(_PAIR_WEIGHTS), list(_PAIR_WEIGHTS.values()), k=length):
            if action in ACTIONS:
                action(rng.choice([pair.decode, pair.prefill]), **draw(rng, ACTIONS[action]))
            else:
                action(pair, **draw(rng, PAIR_ACTIONS[action]))
        pair.drain(overlap=rng.random() < 0.5)


@contextlib.contextmanager
def _repeatable(fields, flags):
    try:
        yield
    except Exception as error:
        error.add_note(f"The config was {fields}. To repeat it:")
        error.add_note(f"python experiments/benchmarks/stress_scheduler.py {flags} --steps=1")
        raise
