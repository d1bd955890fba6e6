"""Runs the same requests under random schedules, and notes what befell them."""

import collections
from typing import NamedTuple

import numpy as np

import mirjax
from mirjax.runtime.batch import bucket_for, buckets
from support.engines import assert_idle


class Repeats(NamedTuple):
    """For each of the params, a completion from every schedule. `met` counts events, and `shapes` the buckets."""

    completions: list
    met: collections.Counter
    shapes: set

    @property
    def variants(self):
        """How many different results each request had."""
        return [len(set(map(bits_of, own))) for own in self.completions]


def bits_of(completion):
    assert completion.error is None
    tops = [[(token, value.hex()) for token, value in top.items()] for top in completion.top_logprobs or ()]
    return repr((completion.token_ids, [value.hex() for value in completion.logprobs], tops))


def repeat(engines, prompt, params, schedules):
    """The first schedule runs each request alone and cold. The seed of each other is its number."""
    engines[0].clear_cache()
    found = Repeats([[engines[0].submit(prompt, own).result()] for own in params], collections.Counter(), set())
    for seed in range(1, schedules + 1):
        llm, random = engines[seed % len(engines)], np.random.default_rng(seed)
        _prepare_cache(llm, random, prompt, found.completions[0][0])
        for own, completion in zip(found.completions, _run(llm, random, prompt, params, found), strict=True):
            own.append(completion)
            found.met.update({"preempted": completion.preemptions, completion.cache_source: 1})
            found.met["hit inside a page"] += bool(completion.cached_tokens % llm.config.page_size)
        assert_idle(llm)
    return found


def _prepare_cache(llm, random, prompt, first):
    """Leaves the last schedule's pages, or none, or those of a relative of the prompt; perhaps on the host."""
    if random.random() < 0.8:
        llm.clear_cache()
    if random.random() < 0.6:
        if isinstance(prompt[0], int):
            shared = (prompt + first.token_ids)[: random.integers(1, len(prompt) + 12)]
            prompt = shared + random.integers(256, size=random.integers(12)).tolist()
        llm.submit(prompt, mirjax.SamplingParams(max_tokens=1)).result()
    if random.random() < 0.4:
        llm.offload_cache()


def _run(llm, random, prompt, params, found):
    arrivals = [(random.integers(6), number, prompt, own) for number, own in enumerate(params)]
    for _ in range(random.integers(llm.config.max_num_seqs + 2)):
        arrivals.append((random.integers(4), None, *_companion(random)))
    random.shuffle(order := np.arange(len(arrivals)))
    handles, others, step = {}, [], 0
    while step < 6 or not all(handle.done() for handle in (*handles.values(), *others)):
        for _, number, *request in (arrivals[index] for index in order if arrivals[index][0] == step):
            handle = llm.submit(*request)
            others.append(handle) if number is None else handles.update({number: handle})
        plans, step = llm.step(), step + 1
        _note(llm, plans if llm.config.data_parallel_size > 1 else [plans], params, found)
    return [handles[number].result() for number in range(len(params))]


def _companion(random):
    """Its options switch on parts of the sampler that the others then pass through."""
    options = [{"temperature": 0}, {}, {"top_k": 5}, {"top_p": 0.8, "top_logprobs": 2}, {"presence_penalty": 0.5}]
    params = mirjax.SamplingParams(max_tokens=int(random.integers(1, 30)), seed=0, **random.choice(options))
    return random.integers(256, size=random.integers(1, 30)).tolist(), params


def _note(llm, plans, params, found):
    for replica, plan in enumerate(plans):
        for row, span in enumerate(plan.spans):
            if span.state.request.params in params:
                found.met.update({"chunked": not span.samples, f"row {row}": 1, f"replica {replica}": 1})
                found.met["beside a prefill"] += span.state.decoding and any(each.length > 1 for each in plan.spans)
                found.shapes.add(bucket_for(buckets(llm.config), [each.spans for each in plans]))
