"""Files and tensor names are resolved as transformers resolves them."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file

import mirjax
from mirjax.checkpoints import Source, check_weights
from mirjax.models import Settings, family_of, weights_of
from support.adapters import TOKENS, hidden_states, pickle_weights, run_python_command
from support.checkpoints import WINDOW_FAMILIES, edit_json, make_checkpoint
from support.encoder_checkpoints import make_bert_checkpoint, make_t5_checkpoint
from support.engines import engine, greedy, random_prompts
from support.oracle import assert_same_answer

HEAD, EMBEDDING, NORM = "lm_head.weight", "model.embed_tokens.weight", "model.norm.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture(scope="module")
def older(tmp_path_factory):
    """Other weights than the tiny model's, in shards."""
    return make_checkpoint(tmp_path_factory.mktemp("older"), seed=1, shard="60KB", tokenizer=False)


def empty(folder):
    family = family_of(settings := Settings(Source.find(folder).read_json("config.json")))
    return family.build(family.read(settings), np.dtype("float32"), scan_layers=True)


def tensors_in(folder):
    """What would be loaded."""
    tensors = check_weights(model := empty(folder), folder)
    names = [name for weight in weights_of(model) for name in weight.layout.tensors()]
    return {name: tensors.read(name, tuple(slice(0, size) for size in tensors.entries[name].shape)) for name in names}


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


def command_in(refusal):
    return str(refusal.value).splitlines()[-1]


def test_a_single_file_wins_over_older_shards(tiny, older, folder):
    shutil.copytree(older, folder, dirs_exist_ok=True)
    assert_same_answer(folder, engine(folder).generate(random_prompts(9), greedy(1)))
    for shard in folder.glob("model-*"):
        shard.unlink()  # As save_pretrained does, which leaves the index.
    np.testing.assert_equal(tensors_in(folder), tensors_in(tiny))


@pytest.mark.parametrize("named", ["model.safetensors.index.json", "tuned/weights.safetensors"])
def test_the_file_that_the_config_names_wins(older, folder, named):
    shutil.copytree(older, folder, dirs_exist_ok=True)
    (folder / "tuned").mkdir()
    save_file(tensors_in(older), folder / "tuned/weights.safetensors")
    edit_json(folder / "config.json", transformers_weights=named)
    np.testing.assert_equal(tensors_in(folder), tensors_in(older))
    for bad, message in [("gone.safetensors", "lacks gone"), ("../x.safetensors", "inside"), ("x.bin", "must be")]:
        edit_json(folder / "config.json", transformers_weights=bad)
        with pytest.raises(mirjax.CheckpointError, match=message):
            tensors_in(folder)


def test_the_shards_count_and_not_where_the_index_puts_a_tensor(older, tmp_path):
    folder = shutil.copytree(older, tmp_path / "model")
    index = folder / "model.safetensors.index.json"
    save_file({NORM: np.full(48, 2, np.float32)}, folder / "patch.safetensors", {"format": "pt"})
    edit_json(index, weight_map=Source.find(folder).read_json(index.name)["weight_map"] | {"x": "patch.safetensors"})
    assert_same_answer(folder, engine(folder).generate(random_prompts(9), greedy(1)))


def test_weights_under_a_name_that_transformers_does_not_look_for_are_named(folder):
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    with pytest.raises(mirjax.CheckpointError, match=r"has consolidated\.safetensors.*transformers_weights"):
        tensors_in(folder)


def test_new_files_win_over_a_stale_manifest(tiny, folder):
    (folder / "mirjax_weights.json").write_text('{"version": 1, "files": {}, "tensors": {}}')
    np.testing.assert_equal(tensors_in(folder), tensors_in(tiny))
    with pytest.raises(mirjax.CheckpointError, match=r"only in pytorch_model\.bin"):
        tensors_in(pickle_weights(folder))


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module._orig_mod.{name}",
        lambda name: re.sub(r"(layers\.\d+\.)", r"\1_fsdp_wrapped_module._checkpoint_wrapped_module.", name),
        lambda name: name.replace("model.", "model._orig_mod."),
        lambda name: f"base_model.model.{name}",
        lambda name: f"model.{name}",
        lambda name: name.removeprefix("model."),
    ],
)
def test_names_under_a_trainers_wrappers_load_from_files_and_dicts(tiny, folder, rename):
    rewrite(folder, lambda tensors: {rename(name): tensor for name, tensor in tensors.items()})
    np.testing.assert_equal(tensors_in(folder), tensors_in(tiny))
    entries = check_weights(empty(tiny), load_file(folder / "model.safetensors")).entries
    assert {name: entry.name for name, entry in entries.items()} == {name: rename(name) for name in tensors_in(tiny)}


@pytest.mark.parametrize(
    ("make", "rename"),
    [
        (make_t5_checkpoint, lambda name: f"module.transformer.{name}"),
        (make_bert_checkpoint, lambda name: f"0.auto_model.{name}"),
        (make_bert_checkpoint, lambda name: f"_orig_mod.bert.{name}".replace("Norm.weight", "Norm.gamma")),
    ],
)
def test_the_other_kinds_of_model_take_such_names_too(tmp_path, make, rename):
    expected = tensors_in(make(tmp_path))
    rewrite(tmp_path, lambda tensors: {rename(name): tensor for name, tensor in tensors.items()})
    np.testing.assert_equal(tensors_in(tmp_path), expected)


def test_two_names_for_one_tensor_must_agree(folder):
    rewrite(folder, lambda tensors: tensors | {f"_orig_mod.{NORM}": tensors[NORM].copy()})
    tensors_in(folder)
    rewrite(folder, lambda tensors: tensors | {NORM: tensors[NORM] + 1})
    with pytest.raises(mirjax.CheckpointError, match=f"_orig_mod.{NORM} and {NORM}.*but differ"):
        tensors_in(folder)


def test_unmerged_lora_tensors_among_a_models_own_are_refused(folder):
    rewrite(folder, lambda tensors: tensors | {"model.embed_tokens.lora_embedding_A.default": np.ones((2, 300))})
    with pytest.raises(mirjax.CheckpointError, match=r"a LoRA tensor.*merge_and_unload"):
        tensors_in(folder)


def test_a_tied_checkpoint_may_store_only_its_head(tied, tmp_path):
    folder = shutil.copytree(tied, tmp_path / "model")
    rewrite(folder, lambda tensors: {HEAD if name == EMBEDDING else name: tensor for name, tensor in tensors.items()})
    np.testing.assert_equal(tensors_in(folder), tensors_in(tied))
    assert check_weights(empty(tied), load_file(folder / "model.safetensors")).entries[EMBEDDING].name == HEAD


def test_an_untied_checkpoint_with_no_head_embeds_and_says_why_it_cannot_generate(tmp_path):
    whole = make_checkpoint(tmp_path / "whole", "Qwen3", head_dim=16)
    folder = shutil.copytree(whole, tmp_path / "headless")
    rewrite(folder, lambda tensors: {name.removeprefix("model."): tensors[name] for name in tensors.keys() - {HEAD}})
    llm = engine(folder)
    np.testing.assert_allclose(llm.embed([TOKENS])[0], hidden_states(folder)[-1], atol=1e-4)
    for call in (
        lambda: llm.generate("a"),
        lambda: llm.score("a", "b"),
        lambda: llm.fork(max_image_pixels=9).generate("a"),
    ):
        with pytest.raises(mirjax.InvalidArgumentError, match=r"no lm_head\.weight.*use embed"):
            call()
    for call in (lambda: mirjax.load_model(folder), lambda: engine(whole, speculation=str(folder))):
        with pytest.raises(mirjax.MirjaxError, match=r"lm_head\.weight"):
            call()


@pytest.mark.parametrize("name", ["tied", "older", "lora"])
def test_the_command_for_a_pickle_converts_it(request, tmp_path, name):
    original = request.getfixturevalue(name)[0] if name == "lora" else request.getfixturevalue(name)
    folder = pickle_weights(shutil.copytree(original, tmp_path / "it's mine"))
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(mirjax.CheckpointError, match="a pickle") as refusal:
        engine(folder)
    run_python_command(command_in(refusal))
    np.testing.assert_equal(tensors_in(folder), tensors_in(original))
    assert {path: path.read_bytes() for path in before} == before


def test_a_pickle_on_the_hub_is_refused_before_it_is_downloaded(tiny, folder, hub, monkeypatch):
    monkeypatch.chdir(folder.parent)
    (folder.parent / "old-safetensors").mkdir()
    with pytest.raises(mirjax.CheckpointError, match=r"hf download owner/old .*old-safetensors-2 && python"):
        engine(hub.publish("owner/old", pickle_weights(folder)))
    assert not hub.downloaded_weights


@pytest.mark.redundant
def test_the_command_for_a_pickle_on_the_hub_runs_in_a_shell(tiny, folder, hub, monkeypatch):
    monkeypatch.chdir(folder.parent)
    with pytest.raises(mirjax.CheckpointError) as refusal:
        engine(hub.publish("owner/old", pickle_weights(folder)))
    programs = os.path.dirname(os.environ.get("TORCH_PYTHON", sys.executable))
    monkeypatch.setenv("PATH", programs, prepend=os.pathsep)
    subprocess.run(command_in(refusal), shell=True, check=True)
    np.testing.assert_equal(tensors_in(folder.parent / "old-safetensors"), tensors_in(tiny))


def test_a_torch_state_dict_updates_an_engine(tied):
    torch = pytest.importorskip("torch")
    model = transformers.AutoModelForCausalLM.from_pretrained(tied, dtype=torch.bfloat16)
    state = model.state_dict(keep_vars=True)
    assert state[HEAD] is state[EMBEDDING] and state[HEAD].requires_grad
    llm = engine(tied)
    llm.update_weights({f"_orig_mod.{name}": tensor for name, tensor in state.items()})
    expected = {name: tensor.detach().float().numpy() for name, tensor in state.items() if name != HEAD}
    np.testing.assert_equal({name: np.asarray(tensor) for name, tensor in llm.weights().items()}, expected)
    with pytest.raises(mirjax.InvalidArgumentError, match=f"{NORM} is offloaded"):
        llm.update_weights(state | {NORM: state[NORM].to("meta")})


def test_a_state_dict_may_have_fused_experts_and_parts_that_are_not_run(tmp_path):
    pytest.importorskip("torch")
    family, settings = WINDOW_FAMILIES["qwen3-moe"]
    experts = make_checkpoint(tmp_path / "experts", family, **settings)
    state = transformers.AutoModelForCausalLM.from_pretrained(experts).state_dict()
    assert "model.layers.0.mlp.experts.3.up_proj.weight" in check_weights(empty(experts), state).entries
    encoder = make_bert_checkpoint(tmp_path / "encoder", "RobertaForMaskedLM")
    for library in (transformers.AutoModel, transformers.AutoModelForMaskedLM):
        check_weights(empty(encoder), library.from_pretrained(encoder).state_dict())
