"""How far mirjax is from what no engine can avoid. It needs no peer.

    python experiments/benchmarks/floor_benchmark.py --parts matmuls,sampling,idle,attention

matmuls: a decode step, with all the host's work, against a program of only its matmuls.
sampling: the largest batch's step with a temperature, top-p and penalties, against the greedy one.
idle: the share of the time in which the device runs no program, by the profiler.
attention: decode attention over more pages than a CPU's cache holds, against a plain read of as many bytes.
"""

import functools
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from jax import lax
from peers import settings
from timing import summary, take_turns, wait_until_idle
from workloads import token_prompts

import mirjax
import mirjax_kernels
from mirjax.models.layers.core import project
from mirjax.models.layers.scan import LayerOf
from mirjax.models.weight import TRANSPOSED, weights_of

ALL_PARTS = ["matmuls", "sampling", "idle", "attention"]
PARTS = settings.define_choices("parts", ALL_PARTS, ALL_PARTS)
BATCH_SIZES = settings.define_numbers("batch_sizes", "8,32", "Requests that decode together.")
CONTEXT = flags.DEFINE_integer("context", 192, "The tokens that each holds at the start.", 1)
STEPS = flags.DEFINE_integer("steps", 8, "The tokens that each decodes in a run.", 1)
DECODE_STEPS = settings.define_numbers(
    "decode_steps", "", "Settings beside the engine's own at which to measure idle time."
)
ATTENTION_BATCHES = settings.define_numbers("attention_batches", "1,8", "Requests in an attention call.")
ATTENTION_CONTEXT = flags.DEFINE_integer("attention_context", 4096, "The tokens of each.", 1)
ATTENTION_MIB = flags.DEFINE_integer("attention_mib", 256, "There are enough layers for so much K/V.", 1)

GREEDY = {"temperature": 0}
SAMPLED = {
    "temperature": 0.8,
    "top_p": 0.9,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.2,
    "frequency_penalty": 0.2,
}


def cached_prompts(llm: mirjax.LLM, rows: int) -> list[list[int]]:
    """The engine has the K/V of each, and computes only its last token again."""
    prompts = token_prompts(llm.tokenizer, [CONTEXT.value + 1] * rows)
    llm.generate(prompts, mirjax.SamplingParams(max_tokens=1, **GREEDY))
    return prompts


class Decodes:
    """Requests that `begin` brings to their first token by hand. A call waits for the rest, as `generate` does."""

    def __init__(self, llm: mirjax.LLM, rows: int, options: Mapping[str, Any]) -> None:
        self._llm, self._options, self._prompts = llm, options, cached_prompts(llm, rows)
        self.begin(1)
        self()

    def begin(self, steps: int) -> None:
        params = mirjax.SamplingParams(max_tokens=1 + steps, ignore_eos=True, **self._options)
        self._handles = [self._llm.submit(prompt, params) for prompt in self._prompts]
        before = self._llm.stats().generated_tokens
        self._llm.step()
        if (made := self._llm.stats().generated_tokens - before) != len(self._handles):
            raise RuntimeError(f"the first step made {made} tokens, not one a request; the cache must hold the prompts")

    def __call__(self) -> None:
        for handle in self._handles:
            if error := handle.result().error:
                raise RuntimeError(error)


def engine_model(llm: mirjax.LLM) -> Any:
    """The engine's model, from its runner, since no public name gives the weights in the engine's layout."""
    return llm._core.runner.parts[0].weights.model


def only_matmuls(llm: mirjax.LLM, rows: int) -> Callable[[int], jax.Array]:
    """Runs those of so many steps: the engine's own matmul on its own arrays, under a scan if it has one.

    Each input takes its signs from the last output, so that they run in order and reuse memory, as in a step.
    """
    model = engine_model(llm)
    unused = None if model.config.tied_head else model.embedding
    weights = [weight for weight in weights_of(model) if weight.layout.projected and weight is not unused]
    arrays, layouts = [weight.get_value() for weight in weights], [weight.layout for weight in weights]
    widths = [layout.shape[-2 if layout.pattern == TRANSPOSED else -1] for layout in layouts]
    inputs = {width: jnp.asarray(np.random.default_rng(0).random((rows, width), np.float32)) for width in set(widths)}

    @jax.jit
    def program(arrays: list[jax.Array], inputs: dict[int, jax.Array], y: jax.Array) -> jax.Array:
        def multiply(layer: jax.Array | None, y: jax.Array) -> jax.Array:
            for array, layout, width in zip(arrays, layouts, widths, strict=True):
                if bool(layout.stack) == (layer is not None):
                    kernel = array if layer is None else LayerOf(array, layer) if layout.native else array[layer]
                    y = project(jnp.copysign(inputs[width], y), kernel, layout)[:, :1]
            return y

        return multiply(None, lax.fori_loop(0, len(model.config.layers), multiply, y))

    first = program(arrays, inputs, jnp.ones((rows, 1)))
    return lambda steps: functools.reduce(lambda y, _: program(arrays, inputs, y), range(steps), first)


def print_rows(work: str, seconds: Mapping[str, Sequence[float]], floor: str) -> None:
    for name, samples in seconds.items():
        ratio = "" if name == floor else f"{summary(np.divide(samples, seconds[floor]), 2):>24} times {floor}"
        print(
            f"{work:14}{name:18}{len(samples):3} rounds{summary(np.multiply(samples, 1000), 1):>26} ms{ratio}",
            flush=True,
        )


def time_steps(llm: mirjax.LLM, rows: int, matmuls: Callable[[int], jax.Array] | None, *, sampling: bool) -> None:
    decodes = {"greedy step": Decodes(llm, rows, GREEDY)}
    decodes |= {"sampled step": Decodes(llm, rows, SAMPLED)} if sampling else {}
    floors = {"its matmuls": lambda: matmuls(STEPS.value)} if matmuls else {}

    def before(name: str) -> object:
        """Either way one step runs, which wakes the threads."""
        return decodes[name].begin(STEPS.value) if name in decodes else matmuls(1).block_until_ready()

    totals = take_turns(decodes | floors, before=before, **settings.rounds())
    seconds = {name: np.divide(total, STEPS.value) for name, total in totals.items()}
    if matmuls:
        print_rows(f"matmuls {rows}", {name: seconds[name] for name in ("greedy step", *floors)}, "its matmuls")
    if sampling:
        print_rows(f"sampling {rows}", {name: seconds[name] for name in decodes}, "greedy step")


def program_spans(run: Callable[[], None]) -> np.ndarray:
    """The start of the first op and the end of the last, in seconds, for each program that the device ran."""
    options, ops = jax.profiler.ProfileOptions(), dict[int, list[tuple[float, float]]]()
    options.python_tracer_level = 0  # It would slow the host, whose time is in question.
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            run()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    for event in (event for plane in profile.planes for line in plane.lines for event in line.events):
        if {"hlo_op", "run_id"} <= (facts := dict(event.stats)).keys():
            ops.setdefault(facts["run_id"], []).append((event.start_ns, event.end_ns))
    if len(ops) < 2:
        raise RuntimeError(f"the profile has the ops of {len(ops)} programs, so there is no gap to measure")
    return np.array(sorted((np.min(edges), np.max(edges)) for edges in ops.values())) / 1e9


def time_idle(llm: mirjax.LLM, rows: int) -> None:
    """Through `generate`, in which the host may plan while the device runs. The profiler slows both a little.

    Each gap counts with the program before it, so the share is that of an engine which never runs out of work.
    """
    prompts, steps, shares, gaps = cached_prompts(llm, rows), llm.config.decode_steps, [], []

    def generate(tokens: int) -> None:
        llm.generate(prompts, mirjax.SamplingParams(max_tokens=tokens, ignore_eos=True, **GREEDY))

    def measure() -> None:
        starts, ends = program_spans(lambda: generate(max(2 * STEPS.value, 4 * steps))).T
        idle = np.maximum(starts[1:] - np.maximum.accumulate(ends)[:-1], 0)
        shares.append(100 * idle.sum() / (starts[-1] - starts[0]))
        gaps.append(1000 * idle.mean())

    generate(2)  # Compiles.
    take_turns({"idle": measure}, **settings.rounds())
    figures = f"{len(gaps):3} rounds{summary(gaps, 2):>26} ms{summary(shares, 2):>24} % of the time"
    print(f"{f'idle {rows}':14}{f'decode_steps {steps}':18}{figures}", flush=True)


def time_attention(llm: mirjax.LLM, rows: int) -> None:
    """Pages lie in random order. The floor is the faster of two reads, which go through them from first to last."""
    shape, page_size = engine_model(llm).config, llm.config.page_size
    dtype, context, generator = jnp.dtype(llm.config.dtype), ATTENTION_CONTEXT.value, np.random.default_rng(0)
    layer_pages = rows * -(-context // page_size)
    layer_shape = mirjax_kernels.pages_shape(layer_pages, page_size, shape.kv_heads, shape.head_dim)
    layer = generator.standard_normal(layer_shape, np.float32).astype(dtype)
    pool = np.concatenate([layer] * (layers := -(-(ATTENTION_MIB.value << 20) // layer.nbytes)))
    heads = shape.heads, shape.kv_heads, shape.kv_heads
    qkv = [jnp.asarray(generator.standard_normal((rows, n, shape.head_dim)), dtype) for n in heads]
    fields = (
        np.arange(rows),
        np.ones(rows),
        np.full(rows, context),
        generator.permutation(layer_pages).reshape(rows, -1),
    )
    batch = mirjax_kernels.RaggedBatch(*(jnp.asarray(field, jnp.int32) for field in fields))
    pages, outputs = {}, {}

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
    def program(name: str, pages: jax.Array, qkv: list[jax.Array], batch: Any) -> tuple[jax.Array, jax.Array]:
        attend = functools.partial(mirjax_kernels.paged_attention, max_query_len=1, implementation=name)
        return lax.scan(
            lambda pages, n: attend(*qkv, pages, batch, page_offset=n * layer_pages)[::-1], pages, jnp.arange(layers)
        )

    def attend(name: str) -> jax.Array:
        pages[name], outputs[name] = program(name, pages[name], qkv, batch)
        return outputs[name]

    names = dict.fromkeys([llm.config.attention, "xla"])
    for name in names:
        pages[name] = jnp.array(pool.view(mirjax_kernels.pages_dtype(dtype, name, jax.default_backend())))
    # BLAS's product with a vector reads several rows at a time, and so beats a loop that only loads, in one stream.
    words = pool.reshape(len(pool), -1).view(np.float32)
    reads = {
        "a read by BLAS": functools.partial(np.dot, words, np.ones_like(words[0])),
        "a read by XLA": jnp.array(words).sum,
    }
    runs = {name: functools.partial(attend, name) for name in names} | reads
    take_turns(runs, 1)  # Compiles.
    seconds = take_turns(runs, before=lambda _: wait_until_idle(), **settings.rounds())
    print_rows(f"attention {rows}", seconds, fastest := min(reads, key=lambda name: np.median(seconds[name])))
    error = np.ptp(np.array(list(outputs.values()), np.float32), axis=0).max()
    rate = pool.nbytes / np.median(seconds[fastest]) / 1e9
    print(f"{'':14}{layers} layers, {pool.nbytes >> 20} MiB, read at {rate:.1f} GB/s; outputs differ by {error:.1e}")


def main(_: list[str]) -> None:
    llm, parts, sizes = settings.load_mirjax(), PARTS.value, sorted(map(int, BATCH_SIZES.value))
    settings.print_setting(llm)
    for rows in sizes:
        if (sampling := "sampling" in parts and rows == sizes[-1]) or "matmuls" in parts:
            time_steps(llm, rows, only_matmuls(llm, rows) if "matmuls" in parts else None, sampling=sampling)
    if "idle" in parts and sizes:
        time_idle(llm, sizes[-1])
        for steps in map(int, DECODE_STEPS.value):
            with llm.fork(decode_steps=steps) as other:
                time_idle(other, sizes[-1])
    for rows in map(int, ATTENTION_BATCHES.value if "attention" in parts else ()):
        time_attention(llm, rows)


if __name__ == "__main__":
    app.run(main)
