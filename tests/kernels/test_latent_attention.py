"""One suite for every back end of latent attention, and then what only `xla` or only `pallas_gpu` has."""

import dataclasses
import functools
import math
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from mirjax_kernels import (
    LATENT_ATTENTION,
    LatentShape,
    RaggedBatch,
    latent_attention,
    latent_pages_shape,
    latent_reference,
    pages_dtype,
    selection,
    traffic,
)
from mirjax_kernels import mosaic_gpu as hardware
from mirjax_kernels.latent import pallas_gpu, xla
from mirjax_kernels.latent.cases import random_case
from mirjax_kernels.latent.selection import trials
from support.devices import TOLERANCE, refused_unless_supported
from support.marks import redundant
from support.targets import TPUS, compile_for, in_compiler_process, lower_for_tpu, memory_of

pytestmark = pytest.mark.slow
MIXED = [(1, 37), (20, 20), (0, 0), (9, 150), (1, 1), (0, 40), (2, 33)]
BFLOAT16 = jnp.dtype("bfloat16")
V2_LITE = LatentShape(16, 576, 512, page_size=64, dtype=BFLOAT16, requests=256, max_pages=2560)
V3 = dataclasses.replace(V2_LITE, heads=128)
LAYERS, POOL_PAGES = 3, 540_000
XLA_FORMS = ["xla", "xla_as_on_a_gpu"]


@pytest.fixture(params=[*XLA_FORMS, "pallas_gpu"])
def implementation(request):
    return request.param


def gpu(kind, capability, **facts):
    return types.SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=capability, **facts)


def options_of(implementation):
    """Runs the Pallas kernel on the real device where there is one, and in its interpreter elsewhere."""
    if implementation in XLA_FORMS:
        return {"implementation": "xla", "interpret": implementation != "xla"}
    interpret = pallas_gpu.unsupported_device(jax.devices()[0]) is not None
    if interpret and (reason := hardware.missing_interpreter()):
        pytest.skip(reason)
    return {"implementation": implementation, "interpret": interpret}


def shape_for(implementation, spans, **fields):
    if implementation == "pallas_gpu":
        fields = {"width": 192, "rank": 128, "dtype": "bfloat16"} | fields
    fields = {"heads": 3, "width": 40, "rank": 32, "page_size": 16, "dtype": "float32"} | fields
    max_pages = max(context for _, context in spans) // fields["page_size"] + 2
    return LatentShape(**fields | {"dtype": jnp.dtype(fields["dtype"])}, requests=len(spans) + 1, max_pages=max_pages)


def sizes_of(shape):
    return {"rank": shape.rank, "scale": shape.width**-0.5}


def run(implementation, shape, case, **options):
    options |= sizes_of(shape) | options_of(implementation)
    stored = pages_dtype(shape.dtype, options["implementation"], jax.default_backend())
    out, pages = latent_attention(*jax.device_put(case._replace(pages=case.pages.view(stored).copy())), **options)
    assert out.dtype == shape.dtype and pages.dtype == stored
    return np.asarray(out, np.float32), np.asarray(pages).view(shape.dtype).astype(np.float32)


def check_case(implementation, shape, case, *, page_offset=0, max_query_len=None):
    expected, written = latent_reference(*case, **sizes_of(shape), page_offset=page_offset)
    out, pages = run(implementation, shape, case, page_offset=page_offset, max_query_len=max_query_len)
    np.testing.assert_allclose(out, expected, rtol=0, atol=TOLERANCE[shape.dtype.name], equal_nan=False)
    np.testing.assert_array_equal(pages, written.astype(np.float32))


def check(implementation, spans, *, gap=1, page_offset=0, first_writes=None, max_query_len=None, **fields):
    shape = shape_for(implementation, spans, **fields)
    case = random_case(shape, spans, gap=gap, page_offset=page_offset, first_writes=first_writes)
    check_case(implementation, shape, case, page_offset=page_offset, max_query_len=max_query_len)


def test_the_reference_equals_jax_own_attention_on_keys_and_values_that_are_projected_up():
    tokens, heads, dim, rotated, rank = 24, 3, 8, 4, 12
    shape = shape_for("xla", [(tokens, tokens)], heads=heads, width=rank + rotated, rank=rank)
    _, latents, pages, batch = random_case(shape, [(tokens, tokens)])
    rng = np.random.default_rng(0)
    q = rng.standard_normal((tokens, heads, dim + rotated), np.float32)
    to_keys = rng.standard_normal((heads, rank, dim), np.float32) / 3
    to_values = rng.standard_normal((heads, rank, dim + rotated), np.float32) / 3
    k, v = (np.einsum("tr,hrd->thd", latents[:, :rank], up) for up in (to_keys, to_values))
    k = np.concatenate([k, np.repeat(latents[:, None, rank:], heads, axis=1)], axis=-1)
    with jax.default_matmul_precision("highest"):
        expected = jax.nn.dot_product_attention(q, k, v, is_causal=True)

    absorbed = np.concatenate([np.einsum("thd,hrd->thr", q[..., :dim], to_keys), q[..., dim:]], axis=-1)
    out, _ = latent_reference(absorbed, latents, pages, batch, rank=rank, scale=(dim + rotated) ** -0.5)
    np.testing.assert_allclose(np.einsum("thr,hrd->thd", out, to_values), expected, atol=1e-5)


def test_a_mixed_batch_equals_dense_attention(implementation):
    check(implementation, MIXED)


@pytest.mark.redundant
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_every_dtype_runs_at_a_published_size(implementation, dtype):
    with refused_unless_supported(implementation, dtype):
        check(implementation, [(1, 150), (6, 70)], heads=16, width=576, rank=512, page_size=64, dtype=dtype)


@pytest.mark.redundant
@pytest.mark.parametrize("heads", [2, 96, 128])
def test_heads_share_their_latents(implementation, heads):
    check(implementation, [(1, 70), (3, 66)], heads=heads)


@pytest.mark.redundant
@pytest.mark.parametrize("page_size", [16, 48, 256])
def test_decodes_on_both_sides_of_page_and_tile_edges(implementation, page_size):
    spans = [(1, edge + step) for edge in (16, 64, 128, 512) for step in (-1, 0, 1)]
    check(implementation, [(0, 20), *spans], page_size=page_size, gap=0, max_query_len=1)


@pytest.mark.redundant
def test_chunks_on_both_sides_of_page_and_tile_edges(implementation):
    spans = [(15, 15), (16, 32), (17, 33), (63, 128), (64, 129), (65, 127), (129, 257), (2, 513)]
    check(implementation, spans, heads=2, gap=0)


@pytest.mark.parametrize("implementation", ["xla", redundant("xla_as_on_a_gpu"), redundant("pallas_gpu")])
def test_the_page_offset_is_applied_and_read_only_positions_come_from_their_pages(implementation):
    check(implementation, [(1, 37), (20, 20), (9, 70)], page_offset=5, first_writes=[37, 0, 65])


@pytest.mark.redundant
def test_a_batch_with_no_queries_gives_zeros_and_writes_nothing(implementation):
    check(implementation, [(0, 20), (0, 0)], gap=4)


@pytest.mark.parametrize("implementation", ["xla", redundant("xla_as_on_a_gpu"), "pallas_gpu"])
def test_a_request_of_nan_changes_no_other(implementation):
    shape = shape_for(implementation, MIXED)
    case = random_case(shape, MIXED, gap=1)
    clean, _ = run(implementation, shape, case)
    spoilt = np.r_[case.batch.query_starts[0], case.batch.query_starts[3] + np.arange(9)]
    case.q[spoilt] = case.latents[spoilt] = case.pages[case.batch.block_tables[[0, 3]]] = np.nan
    out, _ = run(implementation, shape, case)
    assert np.isnan(out[spoilt]).all()
    np.testing.assert_array_equal(np.delete(out, spoilt, axis=0), np.delete(clean, spoilt, axis=0))


def test_scores_far_from_zero_do_not_overflow(implementation):
    shape = shape_for(implementation, MIXED)
    case = random_case(shape, MIXED, gap=1)
    # Every score moves by over 100, up or down, which softmax ignores but a naive exp does not.
    case.latents[:, -1] = case.pages[..., -1] = 32
    case.q[:, ::2, -1], case.q[:, 1::2, -1] = -48, 48
    expected, _ = latent_reference(*case, **sizes_of(shape))
    # A float32 score near 256 is itself rounded to 3e-5.
    atol = TOLERANCE[shape.dtype.name] + 1e-4
    np.testing.assert_allclose(run(implementation, shape, case)[0], expected, rtol=0, atol=atol, equal_nan=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pages": np.zeros((4, 16, 32), np.float32)}, "pages are 32 wide, but the latents are 40"),
        ({"pages": np.zeros((4, 1, 16, 40), np.float32)}, "use latent_pages_shape"),
        ({"pages": np.zeros((4, 16, 40), np.float16)}, "needs pages in float32, but they are float16"),
        ({"latents": np.zeros((3, 1, 40), np.float32)}, r"latents must be \[tokens, width\], \(3, 40\)"),
        ({"latents": np.zeros((3, 40), np.float16)}, "share a dtype"),
        ({"rank": 41}, "rank must be from 1 to the latents' width, 40, but it is 41"),
        ({"batch": RaggedBatch(*[np.zeros(3, int)] * 3, np.zeros((2, 2), int))}, "must each have 2"),
        ({"batch": RaggedBatch(*[np.zeros(2, int)] * 4)}, "block_tables must be"),
        ({"batch": RaggedBatch(*[np.zeros(2, int)] * 3, np.zeros((2, 2), int), np.zeros(2, int))}, "no first_keys"),
        ({"implementation": "native"}, "unknown latent_attention implementation 'native'"),
    ],
)
def test_arguments_that_do_not_fit_are_named(change, message):
    shape = shape_for("xla", [(3, 3)])
    with pytest.raises(ValueError, match=message):
        latent_attention(**random_case(shape, [(3, 3)])._asdict() | sizes_of(shape) | change)


@pytest.fixture
def auto(monkeypatch, tmp_path):
    """Resolves `auto` for a CPU that stands in for a device with this Pallas back end."""

    def choose(pallas, shape):
        monkeypatch.setitem(selection.PALLAS_FOR_PLATFORM, "cpu", pallas)
        selection._automatic.cache_clear()
        return LATENT_ATTENTION.choose("auto", shape, device=jax.devices("cpu")[0], interpret=True)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    yield choose
    selection._automatic.cache_clear()


def test_auto_gives_xla_on_a_cpu_and_on_a_tpu_with_no_warning(auto, recwarn):
    assert auto(None, V3).name == "xla"
    on_a_tpu = auto("pallas_tpu", V3)
    assert on_a_tpu.name == "xla" and "has no Pallas kernel" in on_a_tpu.reason and not recwarn


@pytest.mark.parametrize("dtype", ["bfloat16", redundant("float16"), redundant("float32")])
@pytest.mark.parametrize("form", ["xla", redundant("xla_as_on_a_gpu")])
def test_xla_runs_a_tiny_model_in_every_dtype(form, dtype):
    check(form, MIXED, heads=4, width=24, rank=16, page_size=4, dtype=dtype)


@pytest.mark.redundant
def test_the_tile_sizes_of_a_tpu_equal_dense_attention(monkeypatch):
    monkeypatch.setattr(xla, "_CPU", xla._ACCELERATOR)
    # No other test has this page size, so it is traced afresh.
    check("xla", [*MIXED, (1, 1100), (300, 700), *[(1, 9)] * 20], page_size=8)


@pytest.mark.redundant
@pytest.mark.parametrize("form", XLA_FORMS)
@pytest.mark.parametrize(("width", "rank", "page_size"), [(7, 3, 1), (1, 1, 3), (16, 16, 5), (40, 32, 700)])
def test_xla_takes_any_width_rank_and_page_size(form, width, rank, page_size):
    check(form, MIXED, width=width, rank=rank, page_size=page_size)


@pytest.mark.redundant
@pytest.mark.parametrize("form", XLA_FORMS)
def test_xla_walks_contexts_of_many_blocks(form):
    check(form, [(1, 9000), (300, 1500), (1, 1500), (2, 3000), (1, 1025)])


@pytest.mark.parametrize("form", ["xla", redundant("xla_as_on_a_gpu")])
def test_xla_runs_in_a_scan_over_layers_with_its_heads_sharded(form, on_cpus):
    shape = shape_for(form, MIXED, heads=4, width=24, rank=16, page_size=4)
    q, latents, pages, batch = random_case(shape, MIXED, gap=1)
    offsets, written = np.int32([len(pages), 0]), np.concatenate([pages, -pages])

    def step(q, latents, pages, batch):
        def layer(pages, page_offset):
            options = sizes_of(shape) | options_of(form)
            return latent_attention(q, latents, pages, batch, page_offset=page_offset, **options)[::-1]

        return lax.scan(layer, pages, offsets)

    whole, mesh = PartitionSpec(), Mesh(np.array(jax.devices("cpu")[:2]), ("heads",))
    specs = {
        "in_specs": (PartitionSpec(None, "heads"), whole, whole, whole),
        "out_specs": (whole, PartitionSpec(None, None, "heads")),
    }
    pool, outs = jax.jit(jax.shard_map(step, mesh=mesh, check_vma=False, **specs))(q, latents, written, batch)
    for out, offset in zip(np.asarray(outs), offsets, strict=True):
        expected, written = latent_reference(q, latents, written, batch, **sizes_of(shape), page_offset=offset)
        np.testing.assert_allclose(out, expected, rtol=0, atol=TOLERANCE["float32"], equal_nan=False)
    np.testing.assert_array_equal(pool, written)


@pytest.mark.usual_code
@pytest.mark.parametrize(
    ("dtype", "tokens", "unroll"),
    [
        ("bfloat16", 1, False),
        *(redundant(dtype, tokens, False) for dtype in TOLERANCE for tokens in (2, 64)),
        redundant("float32", 1, True),
        redundant("bfloat16", 64, True),
    ],
)
def test_a_cpu_copies_no_pool_and_does_no_work_for_unused_table_entries(dtype, tokens, unroll, on_cpus):
    def costs(max_pages):
        shape = LatentShape(4, 24, 16, page_size=16, dtype=jnp.dtype(dtype), requests=8, max_pages=max_pages)
        q, latents, pool, batch = arguments_for(shape, tokens)
        pool = pool.update(dtype=pages_dtype(shape.dtype, "xla", "cpu"))
        step = jax.jit(functools.partial(run_layers, **sizes_of(shape), unroll=unroll), donate_argnums=2)
        compiled = step.lower(q, latents, pool, batch).compile()
        memory = memory_of(compiled)
        assert memory["aliased"] >= math.prod(pool.shape) * pool.dtype.itemsize > 100 * memory["temporary"]
        return memory["temporary"], compiled.cost_analysis()["flops"]

    assert costs(max_pages=64) == costs(max_pages=16_384)


@pytest.mark.usual_code
@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        *((form, "float32") for form in XLA_FORMS),
        *(redundant(form, dtype) for form in XLA_FORMS for dtype in ("bfloat16", "float16")),
    ],
)
def test_a_token_in_a_span_of_its_own_has_the_same_bits_whatever_shares_its_batch(form, dtype):
    """As in a deterministic engine: a prompt's tokens share a table, and read each other's latents in one call."""
    spans, rows = [(6, 515), (1, 9000), (3, 3), (1, 1500), (2, 3500)], 8
    shape = shape_for(form, spans, dtype=dtype)
    q, latents, pages, batch = case = random_case(shape, spans)
    expected, written = latent_reference(*case, **sizes_of(shape))
    owners = np.repeat(np.arange(len(spans)), [count for count, _ in spans])
    contexts = np.concatenate([np.arange(context - count, context) + 1 for count, context in spans], dtype=np.int32)

    def run_in_order(tiles):
        """Runs each tile of tokens, in which -1 is padding, on the pages that the tiles before it left."""
        outs, pool = np.full(expected.shape, np.nan, np.float32), pages
        for tile in map(np.array, tiles):
            live, starts = tile >= 0, np.arange(rows, dtype=np.int32)
            apart = RaggedBatch(starts, np.int32(live), contexts[tile], batch.block_tables[owners[tile]])
            out, pool = run(form, shape, case._make([q[tile], latents[tile], pool, apart]), max_query_len=1)
            outs[tile[live]], pool = out[live], pool.astype(shape.dtype)
        np.testing.assert_array_equal(pool.astype(np.float32), written.astype(np.float32))
        return outs

    alone = run_in_order(np.roll([token] + [-1] * (rows - 1), token) for token in range(len(q)))
    np.testing.assert_allclose(alone, expected, rtol=0, atol=TOLERANCE[dtype], equal_nan=False)
    np.testing.assert_array_equal(run_in_order([range(8), [8, 9, 10, 11, 12, -1, -1, -1]]), alone)
    np.testing.assert_array_equal(run_in_order([[11, 10, -1, 7, 1, 0, -1, 8], [12, 5, 4, 9, 6, 3, -1, 2]]), alone)


@pytest.mark.redundant
@pytest.mark.usual_code
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("form", XLA_FORMS)
def test_a_decode_has_the_same_bits_whatever_the_number_of_rows_and_the_width_of_the_table(form, dtype):
    spans = [(1, context) for context in (1100, 9000, 1, 1500, 3500, 600, 2048, 4700)] + [(1, 70)] * 32
    shape = shape_for(form, spans, dtype=dtype)
    q, latents, pages, batch = case = random_case(shape, spans)
    together, _ = run(form, shape, case, max_query_len=1)
    for rows in [4], [6, 1, 0, 2, 20]:
        contexts, starts = batch.context_lens[rows], np.arange(len(rows), dtype=np.int32)
        tables = batch.block_tables[rows, : -(-contexts.max() // shape.page_size)]
        some = RaggedBatch(starts, batch.query_lens[rows], contexts, tables)
        out, _ = run(form, shape, case._make([q[rows], latents[rows], pages, some]), max_query_len=1)
        np.testing.assert_array_equal(out, together[rows])


def arguments_for(shape, tokens):
    """The shapes of a step's arguments."""
    array = jax.ShapeDtypeStruct
    q, latents = array((tokens, shape.heads, shape.width), shape.dtype), array((tokens, shape.width), shape.dtype)
    pool = array(latent_pages_shape(POOL_PAGES, shape.page_size, shape.width), shape.dtype)
    lens = array((shape.requests,), jnp.int32)
    return q, latents, pool, RaggedBatch(lens, lens, lens, array((shape.requests, shape.max_pages), jnp.int32))


def batch_of(shape, spans):
    """The shapes of the queries and the pool, and a batch with no gaps in which no page is shared."""
    lens, contexts = np.int32(spans).T
    q, _, pool, _ = arguments_for(shape, int(lens.sum()))
    tables = np.arange(len(spans) * shape.max_pages, dtype=np.int32).reshape(len(spans), -1)
    return q, pool, RaggedBatch(np.cumsum(lens) - lens, lens, contexts, tables)


def run_layers(q, latents, pages, batch, *, rank, unroll=False, **options):
    """Calls the op as an engine does: the pool is carried, and a layer's inputs depend on the output before."""

    def layer(carry, page_offset):
        q, pages = carry
        new = latents + q[:, 0]
        out, pages = latent_attention(q, new, pages, batch, rank=rank, page_offset=page_offset, **options)
        return (jnp.concatenate([out, q[..., rank:]], axis=-1), pages), None

    return lax.scan(layer, (q, pages), jnp.arange(LAYERS) * (len(pages) // LAYERS), unroll=unroll)[0]


@pytest.mark.redundant
def test_on_a_gpu_the_work_of_xla_follows_the_contexts_and_not_the_table():
    short, long = (xla.branches(*batch_of(V2_LITE, [(1, context)] * 32), max_query_len=1) for context in (500, 100_000))
    assert short == {"attention_decode": 1} and long["attention_decode"] > 4


@pytest.mark.parametrize("target", [TPUS[0], *map(redundant, TPUS[1:])])
def test_xla_lowers_for_a_tpu(target):
    step = functools.partial(run_layers, **sizes_of(V2_LITE), implementation="xla")
    text = lower_for_tpu(target, step, *arguments_for(V2_LITE, 2048), donate_argnums=2)
    assert "stablehlo.while" in text and "attention_decode" not in text and "custom_call" not in text


# A shape, its tokens and its longest query.
COMPILED = {
    "v3 decode": (V3, 256, 1),
    "v2-lite mixed": (V2_LITE, 2048, 2048),
    "v2-lite one decode": (V2_LITE, 1, 1),
    "v2-lite decode": (V2_LITE, 256, 1),
    "v3 mixed": (V3, 2048, 2048),
    **{f"{heads} heads decode": (dataclasses.replace(V3, heads=heads), 64, 1) for heads in (64, 32, 8, 4, 2, 1)},
    **{f"{heads} heads mixed": (dataclasses.replace(V3, heads=heads), 512, 512) for heads in (64, 32, 8, 4, 2, 1)},
    "float16 and small pages": (dataclasses.replace(V2_LITE, dtype=jnp.dtype("float16"), page_size=16), 512, 512),
    "rank 256, too short to split": (dataclasses.replace(V2_LITE, heads=40, width=320, rank=256, max_pages=2), 64, 64),
}


def compile_all(target, implementation, names):
    found = {}
    for name in names:
        shape, tokens, max_query_len = COMPILED[name]
        q, _, pool, _ = arguments = arguments_for(shape, tokens)
        options = {"max_query_len": max_query_len, "implementation": implementation, **sizes_of(shape)}
        compiled = compile_for(target, functools.partial(run_layers, **options), *arguments, donate_argnums=2)
        lines = compiled.as_text().splitlines()
        found[name] = memory_of(compiled) | {
            "pool": 2 * math.prod(pool.shape),
            "queries": 2 * math.prod(q.shape),
            "switches": [re.search(r"attention_(\w+)/", line)[1] for line in lines if " conditional(" in line],
            "unknown loops": sum(" while(" in line and "known_trip_count" not in line for line in lines),
        }
    return found


@pytest.mark.offline_compile
@pytest.mark.redundant
@pytest.mark.parametrize(
    ("target", "name"), [("h100", "v3 decode"), ("h100", "v2-lite one decode"), ("a100", "v2-lite mixed")]
)
def test_on_a_gpu_a_pass_of_xla_is_one_switch_over_loops_of_known_length(target, name):
    found = in_compiler_process(target, compile_all, "xla", [name])[0][name]
    assert found["switches"] == (["decode"] if "decode" in name else ["decode", "prefill"])
    assert found["unknown loops"] == 0
    assert found["aliased"] >= found["pool"] and found["temporary"] < 400 << 20


@pytest.mark.offline_compile
@pytest.mark.parametrize("names", [list(COMPILED)[:2], redundant(list(COMPILED)[2:])], ids=["first", "rest"])
def test_on_an_h100_the_kernel_spills_no_register_never_syncs_and_copies_no_pool(names):
    builds, spills = in_compiler_process("h100", compile_all, "pallas_gpu", names)
    assert len(spills) >= len(names), "ptxas did not report on every kernel"
    assert not any(spills), (names, spills)
    for name, found in builds.items():
        assert not found["switches"] and not found["unknown loops"], name
        assert found["aliased"] >= found["pool"], name
        # The splits' parts and their merge follow the size of the GPU, and not that of the batch.
        assert found["temporary"] <= 4 * found["queries"] + (32 << 20), name


def splits_of(tasks):
    """How many tasks each tile has, in the order of the packed rows."""
    steps = tasks.stop_step - (0 if tasks.first_step is None else tasks.first_step)
    return np.unique(tasks.tile.first_band[steps > 0], return_counts=True)[1].tolist()


def plan_on(gpu, shape, spans, gap=0):
    q, _, batch = batch_of(shape, spans)
    shape = dataclasses.replace(shape, requests=len(spans))
    layout = pallas_gpu.layout_for(gpu, shape, q.shape[0] + gap * len(spans), max(spans)[0])
    return jax.device_get(pallas_gpu.planned_tasks(batch, pallas_gpu.Sight(), layout))


@pytest.mark.parametrize(
    ("heads", "cores", "spans", "splits"),
    [
        # The chunk's last step has one key, which only its last query sees.
        redundant(5, 8, [(1, 3), (0, 9), (3, 257), (1, 600)], [1, 2, 5]),
        (128, 6, [(1, 400), (1, 9)], [2, 1]),
    ],
)
def test_splits_merge_with_no_race_and_move_the_bytes_that_copies_lists(monkeypatch, heads, cores, spans, splits):
    if not options_of("pallas_gpu")["interpret"]:
        pytest.skip("only the interpreter detects races and shows its copies")
    shape, fetched, stored = shape_for("pallas_gpu", spans, heads=heads, page_size=32), [], []

    class Counted(hardware.Hopper):
        def fetch(self, source, buffer, signals, index):
            jax.debug.callback(lambda: fetched.append(2 * math.prod(buffer.shape)))
            super().fetch(source, buffer, signals, index)

        def store_bands(self, buffer, bands, place):
            jax.debug.callback(lambda bands: stored.append(2 * 8 * buffer.shape[1] * int(bands)), bands)
            super().store_bands(buffer, bands, place)

    watchful = dataclasses.replace(hardware.interpreter(), detect_races=True, on_race="raise")
    monkeypatch.setattr(hardware, "interpreter", lambda: watchful)
    monkeypatch.setattr(hardware, "INTERPRETED", hardware.H100._replace(generation=Counted(), cores=cores))
    # No other test has this page size, so it is traced afresh.
    q, _, pages, batch = case = random_case(shape, spans, gap=1)
    check_case("pallas_gpu", shape, case, max_query_len=max(spans)[0])
    jax.effects_barrier()
    assert splits_of(plan_on(hardware.INTERPRETED, shape, spans, gap=1)) == splits

    device = gpu("NVIDIA", "9.0", core_count=cores)
    listed = list(pallas_gpu.copies(q, pages, batch, rank=shape.rank, max_query_len=max(spans)[0], device=device))
    assert sum(copy.bytes for copy in listed if copy.region and copy.region[0] != "task") == sum(fetched)
    masses = 4 * 64 * math.ceil(heads / 64) * sum(count for count in splits if count > 1)
    assert sum(copy.bytes for copy in listed if copy.region is None) == sum(stored) + masses


@pytest.mark.parametrize("shape", [redundant(V2_LITE), V3], ids=["v2-lite", "v3"])
def test_one_long_decode_fills_an_h100_and_reads_each_latent_from_memory_once(shape):
    spans, device = [(1, 131_072)], gpu("NVIDIA H100", "9.0", core_count=132)
    assert splits_of(plan_on(hardware.H100, shape, spans)) == [132 // math.ceil(shape.heads / 64)]
    copies = pallas_gpu.copies(*batch_of(shape, spans), rank=shape.rank, max_query_len=1, device=device)
    assert traffic.count(copies, cache_bytes=50 << 20).stored == 131_072 * 576 * 2


@pytest.mark.redundant
@pytest.mark.parametrize("shape", [V2_LITE, V3], ids=["v2-lite", "v3"])
def test_the_start_up_check_has_uneven_splits_and_whole_tiles_that_go_round_the_ring(shape):
    for spans in trials(interpret=False):
        sized = dataclasses.replace(shape, max_pages=-(-max(context for _, context in spans) // shape.page_size))
        tasks = plan_on(hardware.H100, sized, spans, gap=1)
        assert len(set(splits_of(tasks))) >= 3 and tasks.stop_step[tasks.part < 0].max() > 2


@pytest.mark.redundant
def test_auto_takes_the_kernel_once_it_has_passed_its_start_up_check(auto):
    if reason := hardware.missing_interpreter():
        pytest.skip(reason)
    choice = auto("pallas_gpu", shape_for("pallas_gpu", MIXED))
    assert choice.name == "pallas_gpu" and "passed its self-check" in choice.reason


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        redundant(lambda out, pages: (out, pages), None),
        (lambda out, pages: (out + 0.01, pages), "its output differs from the reference by 0.01 on a small case"),
        redundant(lambda out, pages: (out, pages * 2), "it writes other latents than the reference on a small case"),
    ],
)
def test_the_start_up_check_catches_a_wrong_output_or_a_wrong_write(monkeypatch, damage, reason):
    monkeypatch.setattr(pallas_gpu, "attend", lambda *arguments, **options: damage(*xla.attend(*arguments, **options)))
    assert LATENT_ATTENTION.disagreement("pallas_gpu", shape_for("xla", MIXED), jax.devices()[0], False) == reason


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"dtype": jnp.dtype("float32")}, "needs bfloat16 or float16, but the dtype is float32"),
        ({"rank": 192}, "needs a rank of 128, 256 or 512, but the model's is 192"),
        ({"width": 544}, "a multiple of 64 and at most 576, but the model's is 544"),
        ({"width": 640}, "a multiple of 64 and at most 576, but the model's is 640"),
        ({"page_size": 24}, "a multiple of 16, such as 64, but it is 24"),
    ],
)
def test_auto_falls_back_from_a_shape_that_the_kernel_cannot_run_and_says_why(auto, change, reason):
    with pytest.warns(RuntimeWarning, match=reason):
        choice = auto("pallas_gpu", dataclasses.replace(V2_LITE, **change))
    assert choice.name == "xla" and reason in choice.reason


def test_the_kernel_needs_a_hopper():
    assert pallas_gpu.unsupported_device(gpu("NVIDIA H100", "9.0")) is None
    for device in gpu("NVIDIA A100", "8.0"), gpu("NVIDIA B200", "10.0"), jax.devices("cpu")[0]:
        assert f"(Hopper), but the device is {device.device_kind}" in pallas_gpu.unsupported_device(device)
