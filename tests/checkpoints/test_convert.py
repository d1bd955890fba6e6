"""A converted folder gives the answers of its source, and one that is not whole is refused."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import mirjax
from mirjax.checkpoints import Source, conversion, load_weights
from mirjax.checkpoints.converted import MANIFEST
from mirjax.cli.main import main
from mirjax.models import Decoder, Settings, model_config
from mirjax.split import Split
from support.checkpoints import edit_json, make_mxfp4_checkpoints, make_vision_checkpoint
from support.encoder_checkpoints import make_bert_checkpoint
from support.engines import engine, greedy
from support.oracle import assert_same_answer
from support.splits import loaded, mesh_of


@pytest.fixture(scope="module")
def converted(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("orbax")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(conversion, "_SHARD_BYTES", 100_000)
        assert main(["convert", f"--model={tiny}", f"--output={folder}"]) == 0
    return folder


def test_an_engine_runs_the_folder_and_orbax_itself_reads_the_checkpoints_tensors(tiny, converted):
    import orbax.checkpoint as ocp

    assert_same_answer(tiny, engine(converted).generate("Some text", greedy(2)))
    shards = [ocp.PyTreeCheckpointer().restore(each) for each in (converted / "orbax").iterdir()]
    assert len(shards) > 2 and all(sum(each.nbytes for each in own.values()) <= 100_000 for own in shards)
    found = {name: each for shard in shards for name, each in shard.items()}
    np.testing.assert_equal(found, load_file(tiny / "model.safetensors"))


def test_a_split_model_in_another_dtype_gets_the_same_weights(tiny, converted):
    config, split = model_config(Settings(Source.find(tiny).read_json("config.json"))), Split(devices=2, tensor=2)
    model = Decoder(config, np.dtype("float16"), scan_layers=True, split=split)
    assert len({load_weights(model, each, mesh_of(split), progress=False) for each in (tiny, converted)}) == 1


def test_a_trained_model_is_saved_in_the_dtype_that_is_asked_for(tiny, tmp_path):
    model = mirjax.load_model(tiny)
    model.norm.scale[...] *= 2
    folder = mirjax.convert(tiny, tmp_path / "runs" / "1", weights=model, dtype="bfloat16")
    expected, found = mirjax.tensors_of(model), mirjax.tensors_of(mirjax.load_model(folder))
    assert json.loads((folder / "config.json").read_text())["dtype"] == "bfloat16"
    for name, each in expected.items():
        np.testing.assert_array_equal(found[name], np.asarray(each).astype("bfloat16").astype("float32"))


def test_packed_experts_keep_their_bytes(tmp_path):
    packed, _ = make_mxfp4_checkpoints(tmp_path, num_hidden_layers=1)
    assert loaded(mirjax.convert(packed, tmp_path / "out"), Split())[1] == loaded(packed, Split())[1]


def with_modules(folder):
    (make_bert_checkpoint(folder) / "1_Pooling").mkdir()
    edit_json(folder / "1_Pooling" / "config.json", pooling_mode="cls")
    edit_json(folder / "sentence_bert_config.json", max_seq_length=9)
    (folder / "modules.json").write_text(json.dumps([{"type": "Pooling", "path": "1_Pooling"}]))
    return folder


@pytest.mark.parametrize("make", [with_modules, lambda folder: make_vision_checkpoint(folder, "smolvlm")])
def test_every_file_of_settings_comes_along(tmp_path, make):
    def settings(folder):
        files = (each for each in folder.rglob("*") if each.suffix in (".json", ".jinja") and each.name != MANIFEST)
        return {each.relative_to(folder): each.read_bytes() for each in files}

    assert settings(mirjax.convert(source := make(tmp_path / "in"), tmp_path / "out")) == settings(source)


def test_a_failure_leaves_nothing_and_a_folder_in_use_is_left_alone(tiny, converted, tmp_path, monkeypatch):
    def full(tensors, path):
        assert not (tmp_path / "out").exists()
        raise OSError("the disk is full")

    monkeypatch.setattr(conversion, "_save", full)
    assert main(["convert", f"--model={tiny}", f"--output={tmp_path / 'out'}"]) == 1
    assert not list(tmp_path.iterdir())
    for flags in ([f"--output={converted}"], [], [f"--output={tmp_path}", "--dtype=int8"]):
        assert main(["convert", f"--model={tiny}", *flags]) == 2


def largest(folder):
    return max((each for each in (folder / "orbax").rglob("*") if each.is_file()), key=lambda each: each.stat().st_size)


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_json(folder / MANIFEST, version=2), "version 2 of the format.*upgrade"),
        (lambda folder: edit_json(folder / MANIFEST, "tensors"), f"{MANIFEST} of .* is damaged"),
        (lambda folder: edit_json(folder / MANIFEST, files={"../other": 1}), "outside the checkpoint"),
        (lambda folder: (folder / MANIFEST).unlink(), "incomplete"),
        (lambda folder: (folder / "tokenizer.json").unlink(), r"lacks its file tokenizer\.json"),
        (lambda folder: largest(folder).unlink(), "lacks its file orbax/"),
        (lambda folder: largest(folder).write_bytes(b"cut"), "has 3 bytes, but was written with"),
        (lambda folder: flip(largest(folder)), r"weight in .* is damaged, as its checksum shows"),
        (lambda folder: flip(folder / "orbax" / "0" / "manifest.ocdbt"), r"orbax/0 is damaged"),
    ],
)
def test_damage_is_refused_with_its_cause(converted, tmp_path, damage, message):
    damage(folder := shutil.copytree(converted, tmp_path / "copy"))
    with pytest.raises(mirjax.CheckpointError, match=message):
        mirjax.load_model(folder)
    with pytest.raises(mirjax.CheckpointError, match=message):
        mirjax.convert(folder, tmp_path / "again")
