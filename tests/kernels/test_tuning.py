import dataclasses
import json

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, PartitionSpec

from mirjax_kernels import AttentionShape, paged_attention
from mirjax_kernels.attention import tuning, xla
from mirjax_kernels.attention.cases import random_case

SHAPE = AttentionShape(4, 2, 8, 4, jnp.dtype("float32"), 2, 8)
KEY = tuning.Key.of("cpu", "xla", SHAPE, "decode")
WIDE = {"tiles": 8, "queries": 1, "keys": 256}
ENTRY = KEY._asdict() | {"tiles": WIDE}
pytestmark = pytest.mark.usefixtures("on_cpus")


@pytest.fixture
def file(tmp_path, monkeypatch):
    """The user's file, in a process that has not read it yet."""
    monkeypatch.setenv(tuning.VARIABLE, str(tmp_path / "new" / "tiles.json"))
    tuning._from_file.cache_clear()
    yield tuning.path()
    tuning._from_file.cache_clear()
    tuning._IN_FORCE.set_global(None)


def keys_in_a_block(shape=SHAPE):
    return tuning.tuned("xla", shape, "decode", xla.Tiling(1, 1, 1), xla.candidates).keys


def has_wide_blocks():
    return "1,256]" in str(paged_attention.trace(*random_case(SHAPE, [(1, 9)]), implementation="xla").jaxpr)


def document(**changes):
    return json.dumps({"format": "mirjax tiles", "version": 1, "entries": [ENTRY]} | changes)


def test_a_program_follows_the_table_in_force_and_no_cache_serves_stale_tiles(file):
    assert not has_wide_blocks()
    tuning.store(file, {KEY: WIDE})
    assert has_wide_blocks()
    with tuning.using(tuning.Table()):
        assert not has_wide_blocks()
    tuning.store(file, {KEY: None})
    assert not has_wide_blocks()


def test_storing_keeps_other_entries_and_leaves_nothing_else_behind(file):
    other = KEY._replace(device="TPU v6 lite")
    tuning.store(file, {KEY: WIDE})
    tuning.store(file, {other: {"keys": 512}})
    assert tuning.load(file) == tuning.Table().updated({other: {"keys": 512}, KEY: WIDE})
    assert list(file.parent.iterdir()) == [file]
    assert keys_in_a_block(dataclasses.replace(SHAPE, requests=64, max_pages=1)) == 256
    assert keys_in_a_block(dataclasses.replace(SHAPE, heads=2)) == 1


def test_the_device_is_that_of_the_mesh_even_inside_a_shard_map():
    mesh = AbstractMesh((2,), ("x",), abstract_device=AbstractDevice("NVIDIA L4", None, "gpu"))
    table = tuning.Table().updated({KEY: WIDE, KEY._replace(device="NVIDIA L4"): WIDE | {"tiles": 32, "keys": 1024}})
    spec = PartitionSpec()
    inside = jax.shard_map(lambda: jnp.zeros(keys_in_a_block()), mesh=mesh, in_specs=(), out_specs=spec)
    with tuning.using(table):
        assert (keys_in_a_block(), jax.eval_shape(inside).shape) == (256, (1024,))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (document()[:-9], "Expecting"),
        ("[1, 2]", "does not say"),
        (document(version=2), "its version is 2"),
        (document(entries=[ENTRY | {"heads": "4"}]), 'entry 1 has no "heads" of type int'),
        (document(entries=[ENTRY | {"tiles": {"keys": 1.5}}]), "not whole numbers"),
        (document(entries=[ENTRY, ENTRY | {"tiles": {"keys": 1}}]), "entry 2 gives other tiles"),
    ],
)
def test_a_bad_file_gets_a_warning_and_the_defaults_and_is_never_overwritten(file, text, cause):
    file.parent.mkdir()
    file.write_text(text)
    with pytest.warns(RuntimeWarning, match=f"default tiles.*{cause}.*delete it"):
        assert keys_in_a_block() == 1
    with pytest.raises(ValueError, match=cause):
        tuning.store(file, {KEY: WIDE})
    assert file.read_text() == text


def test_tiles_that_the_back_end_does_not_offer_are_refused():
    with tuning.using(tuning.Table().updated({KEY: WIDE | {"keys": 0}})), pytest.warns(match="offers no decode tiles"):
        assert keys_in_a_block() == 1


def test_several_processes_all_take_the_defaults(file, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.warns(match="must compile the same code"):
        tuning.store(file, {KEY: WIDE})
    assert keys_in_a_block() == 1
