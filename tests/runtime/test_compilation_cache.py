"""The persistent cache is bounded, mends itself, and is apart from the cache of the user's own JAX code."""

import functools
import os
import warnings

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache as jax_cache

from mirjax.jax_scope import engine_scope
from mirjax.runtime import Placement, compilation_cache, programs
from mirjax_kernels.files import cache_home

GIB = 2**30


@pytest.fixture(autouse=True)
def hits(tmp_path, monkeypatch):
    """The programs that were read from a cache. All settings are put back afterwards."""
    found, settings = [], {name: value for name, value in jax.config.values.items() if "_cache" in name}

    def listen(name, **details):
        if name.endswith("cache_hits"):
            found.append(name)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(compilation_cache, "cache_home", cache_home)  # The real one, which other tests replace.
    monkeypatch.setattr(compilation_cache, "_latest", None)
    jax.config.update("jax_enable_compilation_cache", True)
    jax.config.update("jax_compilation_cache_dir", None)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 1.0)
    jax_cache.reset_cache()
    jax.monitoring.register_event_listener(listen)
    yield found
    jax.monitoring.unregister_event_listener(listen)
    for name, value in settings.items():
        jax.config.update(name, value)
    jax_cache.reset_cache()


def adding(name, number):
    """A new function each time, so that only a persistent cache can spare its compilation."""

    def add(x):
        return x + number

    add.__name__ = name
    return add


def users_program(number=1):
    assert jax.jit(adding("users", number))(np.float32(1)) == 1 + number


def programs_of_an_engine(number=1):
    grid = Placement.default()
    program_spec = programs.ProgramSpec(
        adding("step", number), lambda: (grid.spread(jax.ShapeDtypeStruct((1,), np.float32)),)
    )
    return programs.Programs({"step": program_spec}, grid, progress=False)


def engines_program(number=1):
    assert programs_of_an_engine(number).run("step", np.ones(1, np.float32)) == 1 + number


def names_in(folder):
    return sorted({path.name.partition("-")[0] for path in folder.glob("*-cache")})


def entry(path, size, used):
    """It takes no room on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.truncate(size)
    os.utime(path, (used, used))
    return path


def test_the_default_folder_gets_every_program_of_the_engines_and_no_other(tmp_path):
    compilation_cache.use_persistent_cache(True)
    users_program()
    with engine_scope():
        jax.jit(adding("loads_weights", 1))(np.float32(1))
    engines_program()
    assert names_in(tmp_path / "home/mirjax/compiled") == ["jit_loads_weights", "jit_step"]


@pytest.mark.parametrize(("setting", "ours"), [(True, "theirs/mirjax"), ("theirs", "theirs/mirjax"), ("ours", "ours")])
def test_the_users_cache_keeps_its_folder_and_its_threshold(tmp_path, monkeypatch, hits, setting, ours):
    monkeypatch.chdir(tmp_path)
    jax.config.update("jax_compilation_cache_dir", str(tmp_path / "theirs"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 1000.0)
    compilation_cache.use_persistent_cache(setting)
    users_program()
    engines_program()
    assert (names_in(tmp_path / "theirs"), names_in(tmp_path / ours)) == ([], ["jit_step"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
    for run in (users_program, users_program, engines_program):
        run()
    assert (names_in(tmp_path / "theirs"), names_in(tmp_path / ours), len(hits)) == (["jit_users"], ["jit_step"], 2)


def test_each_engine_keeps_its_own_setting(tmp_path):
    built = []
    for number, setting in enumerate((str(tmp_path / "first"), False, str(tmp_path / "last"))):
        compilation_cache.use_persistent_cache(setting)
        built.append(programs_of_an_engine(number))
    with engine_scope():
        for steps in built:
            steps.prepare()
    assert sorted(path.parent.name for path in tmp_path.rglob("*-cache")) == ["first", "last"]


def test_jaxs_own_switch_turns_the_cache_off(tmp_path):
    compilation_cache.use_persistent_cache(str(tmp_path))
    engines_program()
    jax.config.update("jax_enable_compilation_cache", False)
    engines_program(2)
    assert len(list(tmp_path.glob("*-cache"))) == 1


@pytest.mark.parametrize("kept", [0, 0.5, 0.999])
def test_an_entry_that_is_cut_off_is_replaced_without_a_warning(tmp_path, hits, kept):
    compilation_cache.use_persistent_cache(str(tmp_path))
    engines_program()
    (file,) = tmp_path.glob("*-cache")
    os.truncate(file, int(kept * file.stat().st_size))
    with warnings.catch_warnings(action="error"):
        engines_program()
        assert not hits
        engines_program()
    assert len(hits) == 1


def test_an_earlier_releases_cache_is_bounded_and_no_other_file_is_deleted(tmp_path):
    old = functools.partial(entry, size=GIB, used=1000)
    stale = [
        old(tmp_path / f"jit_step-{'0' * 64}-cache"),
        old(tmp_path / f".jit_step-{'1' * 64}-cache.0123456789ab.partial"),
        old(tmp_path / "tokenizers" / f"{'0' * 32}.json"),
        old(tmp_path / "xla_gpu_per_fusion_autotune_cache_dir" / "fusion.textproto"),
    ]
    others = [old(tmp_path / name, used=0) for name in ("notes.txt", "my-cache", "tokenizers/tokenizer.json")]
    recent = [old(tmp_path / f"jit_step-{'2' * 64}-cache", used=2000)]
    recent.append(entry(tmp_path / "tokenizers" / f"{'1' * 32}.json", GIB // 4, 2000))
    compilation_cache.use_persistent_cache(str(tmp_path))
    assert [path for path in (*stale, *others, *recent) if path.exists()] == others + recent


def test_a_running_process_keeps_to_the_bound_and_the_least_recently_used_go_first(tmp_path, hits):
    compilation_cache.use_persistent_cache(str(tmp_path))
    engines_program()
    (first,) = tmp_path.glob("*-cache")
    os.utime(first, (0, 0))
    unused = entry(tmp_path / f"jit_step-{'0' * 64}-cache", 10**6, 1000)
    jax.config.update("jax_compilation_cache_max_size", 10**6 + max(first.stat().st_size, 4096))
    compilation_cache.use_persistent_cache(str(tmp_path))
    engines_program()
    assert len(hits) == 1 and unused.exists()
    engines_program(2)
    assert first.exists() and not unused.exists() and len(list(tmp_path.glob("*-cache"))) == 2


def test_a_folder_that_cannot_be_written_costs_one_warning(tmp_path, caplog):
    (tmp_path / "file").write_text("mine")
    compilation_cache.use_persistent_cache(str(tmp_path / "file"))
    engines_program(1)
    engines_program(2)
    assert caplog.text.count("cannot be kept") == 1 and (tmp_path / "file").read_text() == "mine"


def test_a_bucket_holds_the_programs_and_tokenizers_stay_local(tmp_path, monkeypatch, hits):
    class Bucket(dict):
        put = dict.__setitem__

    buckets = {}
    monkeypatch.setattr(compilation_cache, "LRUCache", lambda url, max_size: buckets.setdefault(url, Bucket()))
    compilation_cache.use_persistent_cache("stand-in://bucket/cache")
    engines_program()
    engines_program()
    assert len(buckets["stand-in://bucket/cache"]) == len(hits) == 1
    assert compilation_cache.tokenizer_folder("stand-in://bucket") == tmp_path / "home/mirjax/compiled/tokenizers"
