"""What is fetched from the hub and when, what happens while it is down, and that `doctor` judges as `LLM` does."""

import re
import shutil

import huggingface_hub
import pytest
from safetensors.numpy import load_file, save_file

import mirjax
from mirjax.checkpoints import Source
from mirjax.cli.main import main
from support.adapters import beside, pickle_weights
from support.checkpoints import byte_tokenizer, edit_json
from support.engines import engine

NAME = "owner/model"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture
def doctor(capsys):
    def run(model):
        code = main(["doctor", f"--model={model}", "--config.attention=xla"])
        return code, *capsys.readouterr()

    return run


def asked_about_files(hub):
    return [path for path in hub.requests if "/resolve/" in path]


def test_named_templates_and_every_other_tokenizer_file_are_fetched(folder, hub):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = {"default": "plain", "tool_use": "with tools"}
    tokenizer.save_pretrained(folder)
    (folder / "added_tokens.json").write_text("{}")
    shutil.copy(folder / "tokenizer.json", folder / "tokenizer.4.0.json")
    edit_json(folder / "tokenizer_config.json", fast_tokenizer_files=["tokenizer.4.0.json"])
    wanted = {"additional_chat_templates/tool_use.jinja", "added_tokens.json", "tokenizer.4.0.json"}
    cached = Source.find(hub.publish(NAME, folder)).fetch_tokenizer()
    assert all((cached / name).is_file() for name in wanted)
    assert engine(NAME).tokenizer.chat_template == tokenizer.chat_template
    for model in (NAME, folder):
        assert wanted <= Source.find(model).fetch_settings().keys()


def test_the_settings_include_a_dense_modules_weights_and_not_the_models(folder, hub):
    edit_json(folder / "sentence_bert_config.json")
    (folder / "modules.json").write_text('[{"path": ""}, {"path": "2_Dense"}]')
    (folder / "2_Dense").mkdir()
    for name in ("config.json", "model.safetensors", "pytorch_model.bin"):
        (folder / "2_Dense" / name).write_text("{}")
    settings = Source.find(hub.publish(NAME, folder)).fetch_settings()
    assert {"modules.json", "sentence_bert_config.json", "2_Dense/config.json"} <= settings.keys()
    assert hub.downloaded_weights == ["2_Dense/model.safetensors"]


def test_a_cached_model_starts_with_no_retries_while_the_hub_is_down(folder, hub, caplog):
    (folder / "modules.json").write_text("[]")
    expected = engine(hub.publish(NAME, folder)).state.cache.fingerprint
    hub.down, hub.requests = True, []
    assert engine(NAME).state.cache.fingerprint == expected
    assert len(hub.requests) == 1
    assert Source.find(NAME).fetch("modules.json")
    assert "cannot be reached" not in caplog.text


def test_a_file_that_is_known_to_exist_is_never_passed_over(folder, hub):
    cached = Source.find(hub.publish(NAME, folder)).fetch_settings()
    cached["generation_config.json"].unlink()
    hub.down = True
    with pytest.raises(mirjax.CheckpointError, match=r"has generation_config\.json, but it is not cached"):
        engine(NAME)


def test_a_hub_that_was_only_slow_at_first_still_gives_the_missing_files(folder, hub):
    Source.find(hub.publish(NAME, folder))
    hub.down = True
    source = Source.find(NAME)
    hub.down = False
    assert source.read_json("generation_config.json")["eos_token_id"] == 257


def test_a_file_that_another_program_never_asked_for_is_named_in_a_warning(folder, hub, caplog):
    hub.publish(NAME, folder)
    for name in {path.name for path in folder.iterdir()} - {"generation_config.json"}:
        huggingface_hub.hf_hub_download(NAME, name)
    assert not huggingface_hub.try_to_load_from_cache(NAME, "special_tokens_map.json")
    with pytest.raises(huggingface_hub.errors.EntryNotFoundError):
        huggingface_hub.hf_hub_download(NAME, "special_tokens_map.json")
    hub.down, hub.requests = True, []
    assert engine(NAME).vocab_size == 300
    assert not asked_about_files(hub)
    assert set(re.findall(r"and (\S+) is not cached", caplog.text)) == {
        "generation_config.json",
        "adapter_config.json",
        "added_tokens.json",
    }


def test_a_mirror_that_lists_no_files_serves_an_adapter(lora, hub):
    hub.lists = False
    assert engine(hub.publish(NAME, lora[0])).state.cache.fingerprint == engine(lora[0]).state.cache.fingerprint


def test_an_unknown_hub_id_is_named(hub):
    with pytest.raises(mirjax.CheckpointError, match=r"owner/typo is not a folder.*check the spelling"):
        engine("owner/typo")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_download_is_advised_only_for_a_file_in_the_cache(folder, hub, name):
    cached = Source.find(hub.publish(NAME, folder)).fetch(name)
    cached.write_text("cut"), (folder / name).write_text("cut")
    with pytest.raises(mirjax.CheckpointError, match=rf"hf download {NAME} {name} --revision \w+ --force-download"):
        engine(NAME)
    with pytest.raises(mirjax.CheckpointError, match=name) as refusal:
        engine(folder)
    assert "download" not in str(refusal.value).replace(str(folder), "")


def without(name):
    def damage(folder, lora):
        tensors = load_file(folder / "model.safetensors")
        del tensors[name]
        save_file(tensors, folder / "model.safetensors")

    return damage


def with_adapter(**fields):
    def damage(folder, lora):
        shutil.copytree(lora, folder, dirs_exist_ok=True)
        edit_json(folder / "adapter_config.json", **fields)

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without("model.norm.weight"), "lacks the tensor model.norm.weight"),
        (lambda folder, _: edit_json(folder / "config.json", intermediate_size=81), "config.json implies"),
        (lambda folder, _: edit_json(folder / "generation_config.json", eos_token_id="2"), "eos_token_id must be"),
        (lambda folder, _: pickle_weights(folder), "a pickle"),
        (with_adapter(peft_type="PREFIX_TUNING"), "PREFIX_TUNING"),
        (with_adapter(r=3), "gives the rank 3"),
    ],
)
def test_doctor_and_llm_refuse_alike_before_any_weight_is_downloaded(folder, lora, hub, doctor, damage, message):
    damage(folder, lora[0])
    with pytest.raises(mirjax.CheckpointError, match=message) as refusal:
        engine(hub.publish(NAME, folder))
    code, _, errors = doctor(NAME)
    assert code != 0 and str(refusal.value) in errors
    assert not hub.downloaded_weights


def test_doctor_accepts_what_llm_does_and_downloads_no_weight(tiny, folder, lora, hub, doctor, tmp_path):
    both = beside(tiny, lora[0], tmp_path / "both")
    edit_json(both / "adapter_config.json", base_model_name_or_path=NAME)
    edit_json(both / "config.json", tie_word_embeddings=True)  # Only values could say whether its head is a copy.
    code, out, _ = doctor(hub.publish(NAME, both))
    assert code == 0 and f"with the adapter {NAME}" in out
    without("lm_head.weight")(folder, None)
    code, out, _ = doctor(hub.publish("owner/headless", folder))
    assert code == 0 and "can embed, but not generate" in out
    assert not hub.downloaded_weights
    assert engine(NAME).state.cache.fingerprint == engine(lora[0]).state.cache.fingerprint


def test_doctor_plans_for_a_config_alone_and_says_what_is_missing(folder, doctor):
    (folder / "model.safetensors").unlink()
    code, out, _ = doctor(folder)
    assert code == 0 and "LLM would refuse" in out and "lacks its weights file" in out


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"bad_words_ids": [[999]]}, "bad_words_ids"),
        ({"max_time": "5"}, "max_time must be"),
        ({"suppress_tokens": list(range(300))}, "ban every token"),
    ],
)
def test_doctor_fails_where_every_request_would(folder, doctor, fields, message):
    edit_json(folder / "generation_config.json", **fields)
    code, _, errors = doctor(folder)
    assert code != 0 and message in errors


def test_doctor_only_notes_what_a_call_with_params_gets_past(folder, doctor):
    edit_json(folder / "generation_config.json", num_beams=4)
    code, out, _ = doctor(folder)
    assert code == 0 and "num_beams=4" in out


def test_doctor_fails_for_weights_that_are_named_and_cannot_be_had(folder, hub, doctor):
    Source.find(hub.publish(NAME, folder)).fetch_settings()
    hub.down = True
    code, _, errors = doctor(NAME)
    assert code != 0 and "the hub cannot be reached" in errors
    (folder / "model.safetensors").unlink()
    edit_json(folder / "model.safetensors.index.json", weight_map={"a": "model-1.safetensors"})
    code, _, errors = doctor(folder)
    assert code != 0 and "lacks its weights file model-1" in errors


@pytest.mark.parametrize("lists", [True, pytest.param(False, marks=pytest.mark.redundant)])
def test_the_cache_serves_a_new_commit_only_once_its_weights_are_there(tiny, folder, hub, doctor, tmp_path, lists):
    def commit_while_down():
        hub.down = True
        source = Source.find(NAME)
        assert source.fetch("model.safetensors") and source.fetch_tokenizer()
        hub.down = False
        return source.commit

    hub.lists = lists
    mirjax.convert(hub.publish(NAME, tiny), tmp_path / "first", format="safetensors")
    first = commit_while_down()
    assert doctor(hub.publish(NAME, folder))[0] == 0
    assert commit_while_down() == first
    mirjax.convert(tiny, tmp_path / "second", weights=NAME, format="safetensors")
    assert commit_while_down() == Source.find(NAME).commit != first


def test_doctor_refuses_a_tokenizer_that_the_first_call_would(folder, doctor):
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(mirjax.CheckpointError, match="tokenizer") as refusal:
        engine(folder).generate("a")
    code, _, errors = doctor(folder)
    assert code != 0 and str(refusal.value) in errors


def test_doctor_reports_a_refusal_of_embed_and_fails_if_the_model_does_nothing_else(folder, doctor):
    (folder / "modules.json").write_text('[{"type": "custom.Router", "path": "1"}]')
    with pytest.raises(mirjax.CheckpointError, match="Router") as refusal:
        engine(folder).embed("a")
    code, out, _ = doctor(folder)
    assert code == 0 and str(refusal.value) in out
    without("lm_head.weight")(folder, None)
    code, _, errors = doctor(folder)
    assert code != 0 and str(refusal.value) in errors
