import dataclasses
import pickle

import jax
import pytest
from ml_collections import ConfigDict

import mirjax
from mirjax.config import CONFIG_FIELDS, OnChange, Trait, config_of, fields_with
from mirjax.snapshots.settings import changes, config_from, described, with_sizes

SIZES = {"context": 1000, "token_bytes": 10, "spare_bytes": 16_000}


def test_an_unknown_field_suggests_the_nearest():
    with pytest.raises(ValueError, match="unknown config field 'max_num_seq'; did you mean 'max_num_seqs'"):
        mirjax.LLM("never looked for", max_num_seq=4)


@pytest.mark.parametrize(
    "fields",
    [{"dtype": "int8"}, {"page_size": 0}, {"policy": "fastest"}, {"policy": mirjax.Policy}, {"admission_reserve": 2}],
)
def test_an_invalid_field_is_named(fields):
    with pytest.raises(ValueError, match=f"^{next(iter(fields))} must be"):
        mirjax.EngineConfig(**fields)


def test_a_config_may_be_a_dict_or_a_config_dict():
    fields = {"dtype": jax.numpy.bfloat16, "page_size": 8}
    assert config_of(fields) == config_of(ConfigDict(fields)) == mirjax.EngineConfig(dtype="bfloat16", page_size=8)


def test_the_pool_comes_from_pages_bytes_or_spare_memory():
    def pages(**fields):
        return mirjax.EngineConfig(**fields).resolve("cpu", **SIZES).num_pages

    assert (pages(num_pages=7), pages(cache_bytes=1000), pages(), pages(max_num_seqs=1)) == (7, 6, 100, 63)
    assert mirjax.EngineConfig(num_pages=7).replace(cache_bytes=1000).num_pages is None


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_pages": 1, "cache_bytes": 1000}, "give only one"),
        ({"cache_bytes": 100}, "one page takes 160"),
        ({"max_model_len": 1001}, "the model knows 1000 positions"),
    ],
)
def test_sizes_that_cannot_work_are_refused(fields, message):
    with pytest.raises(mirjax.InvalidArgumentError, match=message):
        mirjax.EngineConfig(**fields).resolve("cpu", **SIZES)


def test_snapshot_rules_name_real_fields_and_agree_with_each_other():
    for name, declared in CONFIG_FIELDS.items():
        assert set(declared.inherit_unless or ()) <= {*CONFIG_FIELDS, "mesh"}, name
    # A host's field is not restored, so a difference in it must not cost the cache.
    assert {CONFIG_FIELDS[name].on_change for name in fields_with(Trait.HOST)} == {OnChange.CARRY}


def test_a_changed_field_forces_recomputation_only_if_it_declares_that():
    config = mirjax.EngineConfig().resolve("cpu", **SIZES)
    before = config.to_dict()
    after = before | {"seed": 1, "page_size": 8, "decode_steps": 2, "attention": "xla"}
    assert changes(before, after, config) == ["page_size"]
    assert changes(before, before | {"attention": {"own": "Mine"}}, config) == ["attention"]


def test_a_new_engine_inherits_sizes_unless_what_they_depend_on_is_given():
    before = mirjax.EngineConfig().resolve("cpu", **SIZES).to_dict()
    same, other = (with_sizes(mirjax.EngineConfig(), before, given) for given in ([], ["max_num_seqs"]))
    assert (same.page_size, same.max_num_seqs, same.num_pages) == (16, 64, 100)
    assert (other.page_size, other.max_num_seqs, other.num_pages) == (16, None, None)


def test_a_stored_config_gives_up_the_hosts_fields_and_asks_for_the_users_code():
    stored = described(mirjax.EngineConfig(seed=3, progress=False, eviction=len))
    assert config_from(stored, {"eviction": "lfu"}, "restore") == mirjax.EngineConfig(seed=3, eviction="lfu")
    with pytest.raises(mirjax.InvalidArgumentError, match=r"had the eviction len, .* give eviction=\.\.\. to restore"):
        config_from(stored, {}, "restore")


def test_cached_values_do_not_outlive_the_fields_that_they_came_from():
    config = mirjax.EngineConfig(speculation="ngram").resolve("cpu", **SIZES)
    (pool,) = config.pools
    assert (config.lookahead, config.width(pool), config.pools_of(type(pool.specs[0]))) == (8, 63, (pool,))
    assert config.width(dataclasses.replace(pool, pages=5)) == 5
    assert dataclasses.replace(config, draft_tokens=20).lookahead == 21
    assert config.resolve("cpu", **SIZES) == pickle.loads(pickle.dumps(config)) == config
