import jax
import pytest
from ml_collections import ConfigDict

import mirjax
from mirjax.config import config_of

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
