"""Counts the bundles that the TPU compiler schedules for a K/V block, in our kernel and in `ragged_paged_attention`.

It needs `jax[tpu]` and no device. Both kernels get the same heads, pages and tiles, in bfloat16. What is counted is
one turn of the loop over K/V blocks, for all heads: the cheapest way through it that sends for a whole block, waits
for one and multiplies, with each inner loop times its turns. A steady block needs no mask. A last block is masked,
and in our kernel also writes the tile's new K and V, which the peer leaves to another kernel.

`scheduled` includes the empty bundles in which the schedule waits for a unit, and `issued` leaves them out. Neither
includes a wait for memory, or the work once for each tile, so neither is a time. A block that lacks some pages is not
counted: ours then copies only the others, in a loop that costs more for each.
"""

import functools
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from absl import app, flags
from jax.experimental import topologies
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mirjax_kernels import AttentionShape, RaggedBatch, pages_shape
from mirjax_kernels.attention import pallas_tpu, tuning
from mirjax_kernels.attention.layout import Sight
from mirjax_kernels.attention.pallas_tpu_kernel import STRIP, Tiles

TPUS = {"v6e": "v6e-4", "v5e": "v5litepod-4"}
TARGET = flags.DEFINE_enum("target", "v6e", list(TPUS), "The TPU to compile for.")
HEADS = flags.DEFINE_integer("heads", 32, "Query heads.")
KV_HEADS = flags.DEFINE_integer("kv_heads", 8, "K/V heads.")
HEAD_DIM = flags.DEFINE_integer("head_dim", 128, "The size of a head.")
PAGE_SIZE = flags.DEFINE_integer("page_size", 128, "Tokens in a page.")
TILES = flags.DEFINE_multi_string("tiles", [], "The fields of `Tiles`, with commas. By default, the kernel's defaults.")
PEER = flags.DEFINE_bool("peer", True, "Whether to compile the peer too, which needs heads of size 128.")
REQUESTS, MAX_PAGES, PAGES, TOKENS = 128, 512, 4096, 1024
DUMP_OPTIONS = "--xla_jf_dump_llo_text=true --xla_jf_dump_llo_pass_label_regex=post-ra"
PEER_HEAD_DIM = 128  # It compiles for neither 64 nor 256.
FETCH, WAIT, WRITE, MATMUL = "dma.hbm_to_vmem", "dma.done.wait", "dma.vmem_to_hbm", "vmatmul"


class Bundle(NamedTuple):
    ops: frozenset[str]
    target: int | None  # Where it may branch to.


def read_schedule(dumps: Path, function: Callable[..., Any], *args: Any) -> list[Bundle]:
    """Compiles `function`, and gives its one kernel's bundles after register allocation."""
    mesh = Mesh(topologies.get_topology_desc(f"{TARGET.value}:2x2", "tpu").devices[:1], "device")
    sharding = NamedSharding(mesh, PartitionSpec())
    args = jax.tree.map(lambda leaf: leaf.update(sharding=sharding), args)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        jax.jit(function).lower(*args).compile()
    text = max(dumps.glob("*paged*[0-9]-packed-bundles-post-ra.txt")).read_text()  # A name begins with its time.
    return [
        Bundle(frozenset(re.findall(r"= (dma[\w.]+|[sv][a-z]+)", line)), _target(line))
        for line in re.split(r"^ *(?:0|0x[0-9a-f]+) +[A-Z]*:", text, flags=re.MULTILINE)[1:]
    ]


def _target(line: str) -> int | None:
    match = re.search(r"target bundleno = (\d+)", line)
    return int(match[1]) if match else None


def shortest_turn(bundles: list[Bundle], steps: list[tuple[str, int]]) -> list[Bundle]:
    """The shortest turn of the loop over blocks that takes `steps` in order: an op, and its turns if in a loop."""
    branches = {at: bundle.target for at, bundle in enumerate(bundles) if bundle.target is not None}
    # A branch takes effect only after its delay slots.
    delay = min(target - at for at in branches for target in branches.values() if target > at)
    loops = {target: at + delay for at, target in branches.items() if target <= at}

    def has(part: list[Bundle], op: str) -> bool:
        return any(op in bundle.ops for bundle in part)

    blocks = [start for start, stop in loops.items() if all(has(bundles[start:stop], op) for op, _ in steps)]
    first = max(blocks)

    def ways(at: int, left: list[tuple[str, int]]) -> Iterator[list[Bundle]]:
        if at == loops[first]:
            yield from [] if left else [[]]
        elif at in loops and at != first:
            if left and has(body := bundles[at : loops[at]], left[0][0]):
                yield from (body * left[0][1] + rest for rest in ways(loops[at], left[1:]))
        else:
            stop = min(edge for edge in [*branches.values(), *(branch + delay for branch in branches)] if edge > at)
            for bundle in bundles[at:stop]:
                left = left[1:] if left and left[0][0] in bundle.ops else left
            for onward in {stop, max(stop, branches.get(stop - delay, stop))}:
                yield from (bundles[at:stop] + rest for rest in ways(onward, left))

    return min(ways(first, steps), key=len)


def rows(dumps: Path, shape: AttentionShape, tiles: Tiles) -> Iterator[tuple[str, list[Bundle]]]:
    def floats(*dims: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(dims, shape.dtype)

    def ints(*dims: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(dims, jnp.int32)

    tokens, dim, pages_in_block = (
        TOKENS if tiles.tokens > 1 else REQUESTS,
        shape.head_dim,
        tiles.keys // shape.page_size,
    )
    q, per_request, tables = floats(tokens, shape.heads, dim), ints(REQUESTS), ints(REQUESTS, MAX_PAGES)
    fetch = [(FETCH, pages_in_block), (WAIT, pages_in_block)]
    multiply, strips = (MATMUL, shape.kv_heads // tiles.kv_heads), -(-tiles.tokens // STRIP)

    ours = functools.partial(pallas_tpu.attend_in_tiles, tiles=tiles, scale=dim**-0.5, interpret=False)
    new, pages = (
        floats(tokens, shape.kv_heads, 2 * dim),
        floats(*pages_shape(PAGES, shape.page_size, shape.kv_heads, dim)),
    )
    bundles = read_schedule(
        dumps, ours, q, new, pages, RaggedBatch(per_request, per_request, per_request, tables), Sight(), ints()
    )
    yield "ours, steady", shortest_turn(bundles, [*fetch, multiply])
    yield "ours, last", shortest_turn(bundles, [*fetch, (WRITE, strips), multiply, (WAIT, strips)])

    if shape.head_dim == PEER_HEAD_DIM and PEER.value:
        sizes = {"num_queries_per_block": tiles.tokens, "num_kv_pages_per_block": pages_in_block}
        peer = functools.partial(ragged_paged_attention, sm_scale=dim**-0.5, vmem_limit_bytes=100 << 20, **sizes)
        pages = floats(PAGES, shape.page_size, 2 * shape.kv_heads, dim)
        bundles = read_schedule(dumps, peer, q, pages, per_request, tables, ints(REQUESTS + 1), ints(1))
        # Its grid takes 8 K/V heads at a time, if they divide so.
        yield (
            "peer, any",
            shortest_turn(bundles, [*fetch, multiply]) * (1 if shape.kv_heads % 8 else shape.kv_heads // 8),
        )


def main(_: list[str]) -> None:
    sizes = HEADS.value, KV_HEADS.value, HEAD_DIM.value, PAGE_SIZE.value
    shape = AttentionShape(*sizes, jnp.dtype(jnp.bfloat16), REQUESTS, MAX_PAGES)
    with tempfile.TemporaryDirectory() as dumps:
        os.environ.update(
            TPU_SKIP_MDS_QUERY="1",  # Or libtpu asks a cloud's metadata server what machine it is on.
            TPU_WORKER_HOSTNAMES="localhost",
            TPU_ACCELERATOR_TYPE=TPUS[TARGET.value],
            LIBTPU_INIT_ARGS=f"--xla_jf_dump_to={dumps} {DUMP_OPTIONS}",
        )
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_enable_compilation_cache", False)
        chosen = [Tiles(*map(int, text.split(","))) for text in TILES.value]
        print(f"Only compiled, for {TARGET.value} with jax {jax.__version__}\n{'':14}{'scheduled':>10}{'issued':>8}")
        for tiles in chosen or [pallas_tpu.default_tiles(shape, phase) for phase in tuning.PHASES]:
            print(tiles)
            for name, turn in rows(Path(dumps), shape, tiles):
                print(f"{name:14}{len(turn):10}{sum(bool(bundle.ops) for bundle in turn):8}", flush=True)


if __name__ == "__main__":
    app.run(main)
