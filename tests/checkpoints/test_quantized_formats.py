"""Each published format loads to the very values that its own library dequantises it to, however it is sharded."""

import numpy as np
import pytest

from mirjax.checkpoints.export import fingerprint_of
from mirjax.config.parallel import Split
from mirjax.models import weights_of
from mirjax.models.weight import Matmul
from support.checkpoints import WINDOW_FAMILIES, make_checkpoint
from support.marks import redundant
from support.quantized_checkpoints import make_awq, make_compressed, make_fp8
from support.quantized_models import PROJECTIONS, assert_holds, assert_read_as, loaded, packed_modules, planned

FP8, INT4, INT8 = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 4}, {"type": "int", "num_bits": 8}
TENSOR, CHANNEL, GROUP = {"strategy": "tensor"}, {"strategy": "channel"}, {"strategy": "group", "group_size": 16}
BLOCK, ASYMMETRIC = {"strategy": "block", "block_structure": [32, 32]}, {"symmetric": False}


def compressed(*groups, **options):
    return lambda source, folder: make_compressed(source, folder, *groups, **options)


def fp8(*block, **options):
    return lambda source, folder: make_fp8(source, folder, *block, **options)


# The model is 48 wide with an MLP of 80, so blocks of 32 are ragged on both sides.
FORMATS = {
    "fp8 by ragged block": fp8((32, 32)),
    "fp8 by tensor": fp8(None, activation_scheme="static"),
    "fp8 by channel": fp8("channel", scale="weight_scale"),
    "fp8 with ue8m0 scales": fp8((16, 16), scale_fmt="ue8m0"),
    "awq": make_awq,
    "packed int4 by group, with zeros": compressed(INT4 | GROUP | ASYMMETRIC),
    "packed int4 by group": compressed(INT4 | GROUP | {"actorder": "weight"}),
    "packed int4 by channel, with zeros": compressed(INT4 | CHANNEL | ASYMMETRIC),
    "packed int4 by tensor, with zeros": compressed(INT4 | TENSOR | ASYMMETRIC),
    "packed int8 by group, with zeros": compressed(INT8 | GROUP | ASYMMETRIC),
    "packed int8 by channel": compressed(INT8 | CHANNEL),
    "int8 by channel": compressed(INT8 | CHANNEL | {"inputs": INT8 | TENSOR | ASYMMETRIC}),
    "int8 by tensor, with zeros": compressed(INT8 | TENSOR | ASYMMETRIC | {"inputs": INT8 | TENSOR}),
    "int8 by block": compressed(INT8 | BLOCK | {"inputs": INT8 | TENSOR}),
    "naive int4 by group, with zeros": compressed(INT4 | GROUP | ASYMMETRIC, format="naive-quantized"),
    "naive float by channel": compressed(FP8 | CHANNEL),
    "float by tensor": compressed(FP8 | TENSOR | {"inputs": FP8 | TENSOR}),
    "float by group": compressed(FP8 | GROUP | {"inputs": FP8 | TENSOR}),
    "float by block": compressed(FP8 | BLOCK | {"inputs": FP8 | TENSOR}),
    "several groups": compressed(
        INT4 | GROUP,
        FP8 | BLOCK | {"targets": ["re:.*self_attn"]},
        INT8 | CHANNEL | {"targets": ["lm_head"]},
        ignore=[],
    ),
}
EVERYDAY = "fp8 by ragged block", "awq", "packed int4 by group, with zeros", "several groups"


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    family, settings = WINDOW_FAMILIES["qwen3-moe"]
    settings = settings | {"moe_intermediate_size": 32, "num_experts": 4}
    return make_checkpoint(tmp_path_factory.mktemp("experts"), family, tokenizer=False, **settings)


@pytest.mark.parametrize("name", [name if name in EVERYDAY else redundant(name) for name in FORMATS])
def test_a_format_stays_packed_and_equals_its_librarys_dequantisation(tiny, tmp_path, name):
    quantized, twin = FORMATS[name](tiny, tmp_path)
    model, fingerprint = loaded(quantized)
    assert packed_modules(model) - {"lm_head"} == PROJECTIONS
    assert_holds(model, twin)
    assert_read_as(quantized, twin)
    assert fingerprint == loaded(twin)[1]
    from_config = planned(quantized, from_files=False)
    assert [weight.layout for weight in weights_of(from_config)] == [weight.layout for weight in weights_of(model)]


@pytest.mark.parametrize("ways", [2, 4])
@pytest.mark.parametrize("name", [redundant(name) for name in (*EVERYDAY, "packed int8 by group, with zeros")])
def test_shards_may_cut_through_blocks_groups_and_words(tiny, tmp_path, name, ways):
    quantized, twin = FORMATS[name](tiny, tmp_path)
    model, fingerprint = loaded(quantized, Split(devices=ways, tensor=ways), matmul=Matmul.NATIVE, dtype="bfloat16")
    assert packed_modules(model) >= PROJECTIONS
    assert_holds(model, twin)
    assert fingerprint == loaded(twin, dtype="bfloat16")[1] == fingerprint_of(loaded(quantized, dtype="bfloat16")[0])


@pytest.mark.redundant
@pytest.mark.parametrize("make", [fp8((16, 16)), make_awq], ids=["fp8", "awq"])
def test_the_padding_of_an_uneven_shard_holds_zeros(tmp_path, make):
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 6, "head_dim": 8, "intermediate_size": 176}
    quantized, twin = make(make_checkpoint(tmp_path / "floats", tokenizer=False, **sizes), tmp_path)
    split = Split(devices=3, tensor=3)
    (model, fingerprint), (floats, expected) = loaded(quantized, split), loaded(twin, split)
    # A device has 59 of the MLP's inputs, which are too odd to pack.
    assert packed_modules(model) == PROJECTIONS - {"down_proj"} and fingerprint == expected
    for ours, theirs in zip(weights_of(model), weights_of(floats), strict=True):
        np.testing.assert_array_equal(ours.get_raw_value().astype(np.float32), theirs.get_raw_value())


@pytest.mark.parametrize(
    "make",
    [
        redundant(fp8((16, 32), fused=True), id="fused fp8"),
        redundant(fp8(None, fused=True), id="fused fp8 by tensor"),
        redundant(fp8((32, 32)), id="fp8"),
        redundant(make_awq, id="awq"),
        redundant(compressed(INT4 | GROUP | ASYMMETRIC), id="int4"),
    ],
)
def test_experts_stay_packed_under_expert_and_tensor_parallelism(experts, tmp_path, make):
    quantized, twin = make(experts, tmp_path)
    model, fingerprint = loaded(quantized, Split(devices=4, tensor=4, experts=2))
    assert packed_modules(model) == PROJECTIONS
    assert_holds(model, twin)
    assert fingerprint == loaded(twin)[1]


@pytest.mark.redundant
@pytest.mark.parametrize(
    ("make", "in_floats"),
    [
        (fp8(kept=r"lm_head|k_proj"), {"q_proj", "k_proj", "v_proj"}),
        (fp8(kept=r"lm_head|1\.mlp\.down_proj"), {"down_proj"}),
        (compressed(INT4 | GROUP, INT8 | CHANNEL | {"targets": ["re:.*up_proj"]}), {"gate_proj", "up_proj"}),
        (compressed(INT4 | GROUP | {"targets": ["Linear", "Embedding"]}, tables=True), set()),
        (compressed(FP8 | CHANNEL | ASYMMETRIC), PROJECTIONS),
    ],
    ids=["fused with floats", "stacked with floats", "fused with another scheme", "a table", "fp8 with zeros"],
)
def test_what_cannot_stay_packed_is_dequantised(tiny, tmp_path, make, in_floats):
    quantized, twin = make(tiny, tmp_path)
    model, fingerprint = loaded(quantized)
    assert packed_modules(model) == PROJECTIONS - in_floats
    assert_holds(model, twin)
    assert fingerprint == loaded(quantized, scan_layers=False)[1]
