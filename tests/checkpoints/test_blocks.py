"""A process reads only what its devices hold, and the fingerprint does not depend on that."""

import collections
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mirjax.checkpoints import Source, Tensors
from mirjax.checkpoints.blocks import read_blocks
from mirjax.checkpoints.fingerprint import checksum, factors, fingerprint
from mirjax.config.parallel import Split
from mirjax.models.axes import Axis, Fused, indices
from support.checkpoints import WINDOW_FAMILIES, edit_json, make_checkpoint
from support.splits import loaded

STORED = np.arange(1, 1 + 4 * 10 * 3, dtype=np.float32).reshape(4, 10, 3)


@pytest.fixture
def reads(monkeypatch):
    """Every array that comes from a file, by the name of its tensor."""
    found, read = collections.defaultdict(list), Tensors.read

    def recorded(self, name, box):
        found[name].append(read(self, name, box))
        return found[name][-1]

    monkeypatch.setattr(Tensors, "read", recorded)
    return found


def stored(folder, **tensors):
    save_file(tensors, folder / "model.safetensors")
    return Tensors(Source.find(folder))


def padded(block):
    return np.pad(block, [(0, 0), (0, 3 - block.shape[1]), (0, 0)])


@pytest.mark.parametrize(
    ("dimensions", "split", "expected"),
    [
        (
            (4, Fused((Axis("kv_heads", 2), Axis("heads", 4, 2))), 3),
            Split(1, 4, 4),
            {2: STORED[:, [1, 6, 7]], 3: STORED[:, [1, 8, 9]]},
        ),
        (
            (4, Fused((Axis("kv_heads", 2), Axis("heads", 4, 2)), groups=2), 3),
            Split(1, 4, 4),
            {1: STORED[:, [0, 3, 4]], 2: STORED[:, [5, 6, 7]]},
        ),
        (
            (Axis("experts", 4), Axis("expert_mlp", 10), 3),
            Split(1, 8, 1, 2),
            {0: STORED[:2, :3], 1: STORED[:2, 3:6], 7: padded(STORED[2:, 9:])},
        ),
        ((4, Axis("vocab", 10), 3), Split(1, 8, 8), {6: np.zeros((4, 2, 3))}),
    ],
)
def test_some_devices_read_their_own_values_once_and_no_others(tmp_path, reads, dimensions, split, expected):
    blocks = {cut: [indices(each, split, cut) for each in dimensions] for cut in expected}
    np.testing.assert_equal(read_blocks(stored(tmp_path, x=STORED), "x", blocks), expected)
    held = {value for block in expected.values() for value in block.flat} - {0}
    assert sorted(value for each in reads["x"] for value in each.flat) == sorted(held)


def test_a_block_of_one_expert_is_read_from_a_fused_tensor(tmp_path):
    tensors = stored(tmp_path, **{"experts.gate_up_proj": STORED})
    tensors.split_experts({"experts.0.down_proj.weight"})
    found = read_blocks(tensors, "experts.2.up_proj.weight", {0: [np.array([3, 4, -1]), np.arange(3)]})
    np.testing.assert_array_equal(found[0], padded(STORED[:, 8:])[2])


def test_devices_that_hold_the_same_share_one_read(tiny, reads):
    loaded(tiny, Split(replicas=2, devices=4, tensor=4))
    sizes = {name: tensor.size for name, tensor in load_file(tiny / "model.safetensors").items()}
    assert {name: sum(each.size for each in arrays) for name, arrays in reads.items()} == sizes


@pytest.mark.parametrize(("row", "own", "strips"), [(0, True, 1), (9999, True, 3), (slice(0), False, 3)])
def test_a_head_is_compared_with_the_embedding_only_until_it_differs(tmp_path, reads, row, own, strips):
    embedding, head = np.ones((2, 10000, 2), np.float32)
    head[row] = 2
    assert stored(tmp_path, **{"lm_head.weight": head, "model.embed_tokens.weight": embedding}).has_own_head() == own
    assert len(reads["lm_head.weight"]) == strips


def test_experts_that_are_stored_in_different_dtypes_load_on_different_devices(tmp_path):
    family, settings = WINDOW_FAMILIES["qwen3-moe"]
    tensors = load_file(make_checkpoint(tmp_path, family, **settings) / "model.safetensors")
    name = "model.layers.0.mlp.experts.4.down_proj.weight"
    stored(tmp_path, **tensors | {name: tensors[name].astype(np.float16)})
    assert loaded(tmp_path, Split(devices=2, experts=2))[1] == loaded(tmp_path, Split())[1]


@jax.jit
def whole_checksum(tensor):
    return checksum(tensor, factors(list(map(np.arange, tensor.shape))))


def test_whole_arrays_on_a_device_give_the_fingerprint_of_their_checkpoint(tiny):
    model, expected = loaded(tiny, Split())
    tensors = load_file(tiny / "model.safetensors")
    assert fingerprint(model, {name: np.asarray(whole_checksum(each)) for name, each in tensors.items()}) == expected


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "uint8"])
def test_a_checksum_follows_every_bit_and_every_place(dtype):
    square = np.random.default_rng(0).uniform(1, 200, (8, 8)).astype(dtype)
    bits = square.view(f"uint{8 * square.itemsize}")
    flips = [bits ^ where << bit for bit in range(8 * square.itemsize) for where in (1, np.eye(8, dtype=bits.dtype))]
    moves = square.T, square[::-1], square[:, ::-1], square[[1, 0, *range(2, 8)]]
    found = np.array([whole_checksum(each) for each in (square, *moves, *(each.view(dtype) for each in flips))])
    assert all(len(set(lane)) == len(found) for lane in found.T)


def test_the_fingerprint_follows_the_config_and_which_tensor_is_where(tiny, tmp_path):
    prints, folder = {loaded(tiny, Split())[1]}, shutil.copytree(tiny, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    gate, up = (f"model.layers.1.mlp.{name}_proj.weight" for name in ("gate", "up"))
    save_file(tensors | {gate: tensors[up], up: tensors[gate]}, folder / "model.safetensors")
    prints.add(loaded(folder, Split())[1])
    edit_json(folder / "config.json", rms_norm_eps=0.1)
    assert len(prints | {loaded(folder, Split())[1]}) == 3
