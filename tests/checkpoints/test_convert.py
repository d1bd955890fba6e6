"""A converted folder gives the answers of its source, and one that is not whole is refused."""

import json
import os
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
import transformers
from flax import nnx
from safetensors.numpy import load_file, save_file

import mirjax
from mirjax.checkpoints import Source, check_weights, conversion, load_weights
from mirjax.checkpoints.converted import MANIFEST
from mirjax.checkpoints.load import build_for
from mirjax.cli.main import main
from mirjax.config.parallel import Split
from mirjax.models import Decoder, Settings, model_config, weights_of
from support.checkpoints import (
    HYBRID_FAMILIES,
    WINDOW_FAMILIES,
    edit_json,
    make_checkpoint,
    make_mxfp4_checkpoints,
    make_vision_checkpoint,
)
from support.encoder_checkpoints import make_bert_checkpoint, make_t5_checkpoint
from support.engines import engine, greedy
from support.exports import (
    TOKENS,
    as_transformers_loads,
    assert_loads_the_same,
    loaded_dtype,
    read_config,
    save_decoder_with_no_head,
    save_named_templates,
    save_with_adapter,
    stored_tensors,
)
from support.oracle import assert_same_answer
from support.replacements import causal_lm_state
from support.splits import loaded, mesh_of

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER |= {"image_size": 32, "patch_size": 2}


def decoder(name, **settings):
    family, defaults = (WINDOW_FAMILIES | HYBRID_FAMILIES)[name]
    return lambda folder: make_checkpoint(folder, family, **defaults | settings)


FAMILIES = {
    **{name: decoder(name) for name in WINDOW_FAMILIES | HYBRID_FAMILIES},
    "llama": make_checkpoint,
    "qwen2, tied": lambda folder: make_checkpoint(folder, "Qwen2", tie_word_embeddings=True),
    "qwen3": lambda folder: make_checkpoint(folder, "Qwen3", head_dim=16),
    "no head": lambda folder: save_decoder_with_no_head(folder, make_checkpoint(folder / "whole")),
    "no head, with a tower": lambda folder: save_decoder_with_no_head(
        folder, decoder("gemma3", vision_config=TOWER)(folder / "whole")
    ),
    "mxfp4": lambda folder: make_mxfp4_checkpoints(folder)[0],
    "gemma3 with a tower": decoder("gemma3", vision_config=TOWER),
    "gemma3 with a tower, untied": decoder("gemma3", vision_config=TOWER, tie_word_embeddings=False),
    "qwen3.5 with a tower": lambda folder: make_vision_checkpoint(folder, "qwen3.5"),
    "qwen3.5-moe with a tower": lambda folder: make_vision_checkpoint(folder, "qwen3.5-moe"),
    "smolvlm": lambda folder: make_vision_checkpoint(folder, "smolvlm"),
    "t5": make_t5_checkpoint,
    "flan-t5": lambda folder: make_t5_checkpoint(folder, gated=True),
    "bert": make_bert_checkpoint,
    "bert with a head": lambda folder: make_bert_checkpoint(folder, "BertForMaskedLM"),
    "bert with a head, untied": lambda folder: make_bert_checkpoint(
        folder, "BertForMaskedLM", tie_word_embeddings=False
    ),
    "roberta with a head": lambda folder: make_bert_checkpoint(folder, "RobertaForMaskedLM"),
    "bert with a classifier": lambda folder: make_bert_checkpoint(folder, "BertForSequenceClassification"),
    "xlm-roberta": lambda folder: make_bert_checkpoint(folder, "XLMRobertaModel"),
}


# Each of these stores its tensors as another family does.
ALIKE = ("llama", "mistral", "gemma3", "qwen3", "qwen3.5", "qwen3.5-moe", "qwen3.5 with a tower", "gpt-oss")


def redundant(*families):
    return [pytest.param(family, marks=pytest.mark.redundant) for family in families]


def export(model, folder, **options):
    return mirjax.convert(model, folder, format="safetensors", progress=False, **options)


def logits_of(model, tokens):
    return nnx.jit(lambda model, tokens: model(tokens))(model, np.array(tokens))


def as_mirjax_reads(folder):
    """The tensors that mirjax would load, by their public names. Nothing is compiled."""
    source = Source.find(folder)
    model, stored = build_for(Settings(source.read_json("config.json")), source, np.dtype("float32"), True)
    check_weights(model, stored)
    shapes = {name: shape for weight in weights_of(model) for name, shape in weight.layout.tensors().items()}
    return {model.public_name(name): stored.read(name, (slice(0, shape[0]),)) for name, shape in shapes.items()}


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


def test_a_folder_of_version_1_gives_the_answer_that_it_gave(tmp_path):
    folder = Path(__file__).with_name("converted_1")
    recorded = json.loads(folder.with_suffix(".json").read_text())
    logits = logits_of(mirjax.load_model(folder), recorded["tokens"])
    np.testing.assert_allclose(logits[-1], recorded["last_logits"], atol=1e-4, rtol=0)
    np.testing.assert_equal(as_mirjax_reads(export(folder, tmp_path)), as_mirjax_reads(folder))


@pytest.mark.parametrize("family", [*(name for name in FAMILIES if name not in ALIKE), *redundant(*ALIKE)])
def test_transformers_and_mirjax_load_the_safetensors_of_a_checkpoint_and_of_a_dict(tmp_path, monkeypatch, family):
    monkeypatch.setattr(conversion, "_SHARD_BYTES", 100_000)
    source = FAMILIES[family](tmp_path / "in")
    tensors, folder = as_mirjax_reads(source), export(source, tmp_path / "out")
    assert len(list(folder.glob("model-*-of-*.safetensors"))) > 1
    assert_loads_the_same(folder, source)
    np.testing.assert_equal(as_mirjax_reads(folder), tensors)
    from_dict = export(source, tmp_path / "dict", weights=tensors)
    np.testing.assert_equal(stored_tensors(from_dict), stored_tensors(folder))
    assert read_config(from_dict) == read_config(folder) == read_config(source)


@pytest.mark.parametrize(
    "family",
    ["llama", *redundant("gemma3 with a tower", "gpt-oss", "qwen3-next", "qwen3.5-moe with a tower", "smolvlm")],
)
def test_transformers_gives_the_logits_of_a_trained_model(tmp_path, family):
    source = FAMILIES[family](tmp_path / "in")
    model = mirjax.load_model(source)
    model.embedding[...] *= 1.5
    logits, _ = as_transformers_loads(export(source, tmp_path / "out", weights=model))
    np.testing.assert_allclose(logits, logits_of(model, TOKENS), atol=1e-4, rtol=0)


def test_arrays_of_any_strides_keep_their_values_and_the_files_are_as_readable_as_any(tiny, tmp_path):
    tensors = load_file(tiny / "model.safetensors")
    folder = export(tiny, tmp_path, weights={name: np.asfortranarray(tensor) for name, tensor in tensors.items()})
    np.testing.assert_equal(stored_tensors(folder), tensors)
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1


@pytest.mark.parametrize("format", ["orbax", "safetensors"])
def test_the_host_lets_go_of_a_shard_before_it_reads_the_next(tiny, tmp_path, monkeypatch, format):
    read, alive, peaks = mirjax.checkpoints.Tensors.read, {}, []

    def counted(self, name, box):
        tensor = read(self, name, box)
        alive[name] = tensor.nbytes
        weakref.finalize(tensor, alive.pop, name, None)
        peaks.append(sum(alive.values()))
        return tensor

    monkeypatch.setattr(conversion, "_SHARD_BYTES", 100_000)
    monkeypatch.setattr(mirjax.checkpoints.Tensors, "read", counted)
    mirjax.convert(tiny, tmp_path, format=format)
    largest_tensor = max(tensor.nbytes for tensor in load_file(tiny / "model.safetensors").values())
    assert 80_000 < max(peaks) <= 100_000 + largest_tensor


def test_a_head_that_mirjax_does_not_run_passes_through_orbax_and_follows_a_trained_embedding(tmp_path):
    source = make_bert_checkpoint(tmp_path / "in", "BertForMaskedLM", num_hidden_layers=1)
    embedding, tensors = "bert.embeddings.word_embeddings.weight", load_file(source / "model.safetensors")
    buffers = {"cls.predictions.decoder.weight": tensors[embedding], "bert.embeddings.position_ids": np.arange(64)}
    save_file(tensors | buffers, source / "model.safetensors", {"format": "pt"})
    assert_loads_the_same(export(mirjax.convert(source, tmp_path / "orbax"), tmp_path / "back"), source)

    trained = {name: tensor * 2 for name, tensor in as_mirjax_reads(source).items()}
    _, state = as_transformers_loads(export(source, tmp_path / "trained", weights=trained))
    np.testing.assert_array_equal(state["cls.predictions.decoder.weight"], tensors[embedding] * 2)

    (source / "model.safetensors").unlink()
    with pytest.raises(mirjax.CheckpointError, match=r"BertForMaskedLM has a head, but no safetensors hold it"):
        export(source, tmp_path / "headless", weights=trained)


@pytest.mark.parametrize("family", ["gemma3 with a tower", "bert with a head"])
def test_the_state_of_a_model_from_transformers_replaces_its_towers_and_heads_too(tmp_path, family):
    source = FAMILIES[family](tmp_path / "in")
    trained = {name: tensor * 2 for name, tensor in as_transformers_loads(source)[1].items()}
    np.testing.assert_equal(as_transformers_loads(export(source, tmp_path / "out", weights=trained))[1], trained)


def test_weights_may_lack_an_untied_head_only_if_their_checkpoint_does(tiny, tmp_path):
    tensors = load_file(tiny / "model.safetensors")
    del tensors["lm_head.weight"]
    with pytest.raises(mirjax.CheckpointError, match=r"lacks the tensor lm_head\.weight"):
        export(tiny, tmp_path / "out", weights=tensors)
    save_file(tensors, shutil.copytree(tiny, tmp_path / "in") / "model.safetensors")
    folder = export(tmp_path / "in", tmp_path / "out", weights=tensors)
    assert read_config(folder) == read_config(tiny) and stored_tensors(folder).keys() == tensors.keys()


def test_a_config_alone_is_enough_for_weights_that_lack_nothing(tiny, tmp_path):
    (tmp_path / "in").mkdir()
    shutil.copy(tiny / "config.json", tmp_path / "in")
    edit_json(tmp_path / "in" / "config.json", transformers_weights="other.safetensors")
    flags = [f"--model={tmp_path / 'in'}", f"--weights={tiny}", f"--output={tmp_path / 'out'}", "--format=safetensors"]
    assert main(["convert", *flags]) == 0
    assert_loads_the_same(tmp_path / "out", tiny)


@pytest.mark.parametrize("family", ["qwen2, tied", "gemma3 with a tower", "t5"])
def test_a_head_that_was_trained_apart_is_untied_in_the_config(tmp_path, family):
    source = FAMILIES[family](tmp_path / "in")
    if family == "t5":
        edit_json(source / "config.json", "scale_decoder_outputs")
    tensors = as_mirjax_reads(source)
    head = 2 * tensors.get("model.embed_tokens.weight", tensors.get("shared.weight"))
    folder = export(source, tmp_path / "out", weights=tensors | {"lm_head.weight": head})
    config = read_config(folder)
    assert config["tie_word_embeddings"] is config.get("text_config", config)["tie_word_embeddings"] is False
    np.testing.assert_allclose(as_transformers_loads(folder)[0], 2 * as_transformers_loads(source)[0], atol=1e-5)


def named_dtypes(folder):
    config = read_config(folder)
    sections = (config, config["text_config"], config["vision_config"])
    return [{section[key] for key in ("dtype", "torch_dtype") if key in section} for section in sections]


def test_the_config_names_the_dtype_that_is_stored(tmp_path):
    source = decoder("gemma3", vision_config=TOWER, dtype="bfloat16")(tmp_path / "in")
    config = read_config(source)
    nested = {name: config[name] | {"torch_dtype": "bfloat16"} for name in ("text_config", "vision_config")}
    edit_json(source / "config.json", "dtype", torch_dtype="bfloat16", **nested)

    cast = mirjax.convert(source, tmp_path / "cast", dtype="float32")
    assert named_dtypes(cast) == [{"float32"}] * 3
    assert {tensor["dtype"] for tensor in json.loads((cast / MANIFEST).read_text())["tensors"].values()} == {"F32"}

    trained = export(source, tmp_path / "trained", weights=as_mirjax_reads(cast))
    assert named_dtypes(trained) == [{"float32"}, {"float32"}, {"bfloat16"}] and loaded_dtype(trained) == "float32"


def test_an_orbax_config_names_the_dtype_of_most_values(tiny, tmp_path):
    tensors = load_file(tiny / "model.safetensors")
    mixed = {name: tensor.astype("bfloat16" if "proj" in name else "float32") for name, tensor in tensors.items()}
    assert read_config(mirjax.convert(tiny, tmp_path, weights=mixed))["dtype"] == "bfloat16"


def test_a_value_that_float16_cannot_hold_is_refused(tiny, tmp_path):
    tensors = load_file(tiny / "model.safetensors")
    tensors["model.norm.weight"][3] = 1e5
    with pytest.raises(mirjax.InvalidArgumentError, match=r"model\.norm\.weight .* too large for float16"):
        export(tiny, tmp_path / "out", weights=tensors, dtype="float16")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("write", [mirjax.convert, export])
def test_named_chat_templates_survive(tiny, tmp_path, write):
    templates = {"default": "{{ messages[0].content }}", "tool_use": "{{ tools }}", "rag": "{{ documents }}"}
    save_named_templates(source := shutil.copytree(tiny, tmp_path / "in"), templates)
    folder = write(source, tmp_path / "out")
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == templates


def test_an_adapter_is_merged_in_and_its_files_stay_behind(tiny, tmp_path):
    save_with_adapter(tmp_path / "in", tmp_path / "merged", tiny)
    folder = export(tmp_path / "in", tmp_path / "out")
    assert not list(folder.glob("adapter*"))
    logits, merged, base = (as_transformers_loads(model)[0] for model in (folder, tmp_path / "merged", tiny))
    np.testing.assert_allclose(logits, merged, atol=1e-4, rtol=0)
    assert np.abs(logits - base).max() > 0.1


def test_an_address_is_refused_as_the_output_and_so_is_an_unknown_format(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["convert", f"--model={tiny}", "--output=gs://bucket/run"]) == 2
    with pytest.raises(mirjax.InvalidArgumentError, match="format must be orbax or safetensors, but is 'gguf'"):
        mirjax.convert(tiny, "out", format="gguf")
    assert not list(tmp_path.iterdir())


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

    monkeypatch.setattr("mirjax.checkpoints.writers._save_orbax", full)
    assert main(["convert", f"--model={tiny}", f"--output={tmp_path / 'out'}"]) == 1
    assert not list(tmp_path.iterdir())
    for flags in ([f"--output={converted}"], [], [f"--output={tmp_path}", "--dtype=int8"]):
        assert main(["convert", f"--model={tiny}", *flags]) == 2


@pytest.mark.parametrize(
    ("family", "architecture"),
    [
        ("llama", "MyLlamaModel"),
        ("gemma3 with a tower", "Gemma3ForCausalLM"),
        pytest.param("llama", "LlamaModel", marks=pytest.mark.redundant),
        pytest.param("gemma3 with a tower, untied", "Gemma3Model", marks=pytest.mark.redundant),
        pytest.param("qwen3.5 with a tower", "Qwen3_5ForCausalLM", marks=pytest.mark.redundant),
    ],
)
def test_the_auto_class_finds_every_tensor_whatever_architectures_says(tmp_path, family, architecture):
    source = FAMILIES[family](tmp_path / "in")
    edit_json(source / "config.json", architectures=[architecture])
    np.testing.assert_equal(causal_lm_state(export(source, tmp_path / "out")), causal_lm_state(source))


def test_a_model_with_no_head_keeps_one_from_its_weights_or_its_checkpoint_but_no_tied_copy(tiny, tmp_path):
    source, tensors = shutil.copytree(tiny, tmp_path / "in"), stored_tensors(tiny)
    edit_json(source / "config.json", architectures=["LlamaModel"])
    body = {name: tensor for name, tensor in tensors.items() if name != "lm_head.weight"}
    np.testing.assert_equal(stored_tensors(export(source, tmp_path / "kept", weights=body)), tensors)
    save_file(body, source / "model.safetensors")
    for name, weights in {"dict": tensors, "model": mirjax.load_model(tiny)}.items():
        np.testing.assert_equal(stored_tensors(export(source, tmp_path / name, weights=weights)), tensors)
    edit_json(source / "config.json", tie_word_embeddings=True)
    tied = body | {"lm_head.weight": body["model.embed_tokens.weight"]}
    assert len(stored_tensors(export(source, tmp_path / "tied", weights=tied))) == len(body)


def test_nested_modules_and_the_code_that_the_settings_name_are_copied(tiny, tmp_path, hub):
    source = shutil.copytree(tiny, tmp_path / "in")
    copied = {
        "modules.json": json.dumps([{"type": "custom_st.Router", "path": "2_Router"}]),
        "2_Router/router_config.json": "{}",
        "2_Router/query_0_Dense/model.safetensors": "weights",
        "modeling_x.py": "from .layers_x import Layer\nraise SystemExit",
        "layers_x.py": "from .modeling_x import Model",
        "tokenization_x.py": "raise SystemExit",
        "custom_st.py": "raise SystemExit",
    }
    left = {"train.py": "raise SystemExit", "2_Router/query_0_Dense/pytorch_model.bin": "the same weights"}
    for name, text in (copied | left).items():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(text)
    edit_json(source / "config.json", auto_map={"AutoModel": "modeling_x.Model", "AutoConfig": "a/b--train.Config"})
    edit_json(source / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "tokenization_x.Fast"]})
    for model, output in ((source, "local"), (hub.publish("owner/model", source), "remote")):
        folder = export(model, tmp_path / output)
        assert {name: (folder / name).read_text() for name in copied | left if (folder / name).exists()} == copied


def test_an_empty_folder_is_filled_and_not_replaced(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = tmp_path.stat()
    export(tiny, ".")
    assert os.path.samestat(tmp_path.stat(), before)
    assert not [name for name in os.listdir() if name.startswith(".")]
    np.testing.assert_equal(stored_tensors(Path()), stored_tensors(tiny))


def test_an_empty_folder_stays_empty_if_filling_it_fails(tiny, tmp_path, monkeypatch):
    rename = Path.rename

    def failing(path, target):
        if target == tmp_path / "model.safetensors.index.json":
            assert (tmp_path / "config.json").exists()
            raise OSError("the disk is full")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(OSError, match="the disk is full"):
        export(tiny, tmp_path)
    assert not os.listdir(tmp_path)


def test_an_output_under_a_file_is_refused_before_the_model_is_read(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(mirjax.InvalidArgumentError, match="file is not a folder"):
        export(tmp_path / "no model", tmp_path / "file" / "runs" / "1")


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
