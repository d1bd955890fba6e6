"""What a quantised checkpoint's config says, what its files say, and what is refused."""

import json
import shutil

import pytest

import mirjax
from mirjax.cli.main import main
from mirjax.models import Settings, empty_model, family_of
from mirjax.models.schemes import stored_schemes
from mirjax.models.weight import Scheme
from support.checkpoints import edit_json, make_checkpoint
from support.engines import engine
from support.quantized_checkpoints import edit_quantization, edit_tensors, make_awq, make_compressed, make_fp8
from support.quantized_models import PROJECTIONS, assert_read_as, packed_modules, planned

QUERY = "model.layers.0.self_attn.q_proj"
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 16}
LLAMA = {"model_type": "llama", "vocab_size": 64, "hidden_size": 64, "intermediate_size": 64}
LLAMA |= {"num_hidden_layers": 2, "num_attention_heads": 2}


def compressed(weights=(), **others):
    groups = {"group_0": {"targets": ["Linear"], "weights": INT4 | dict(weights)}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups} | others


@pytest.mark.parametrize(
    ("config", "message"),
    [
        *(({"quant_method": name}, f"with {name},") for name in ("gptq", "bitsandbytes", "modelopt", "fbgemm_fp8")),
        ({"quant_method": "awq", "version": "GEMV"}, "awq with version GEMV"),
        ({"quant_method": "awq", "format": "marlin"}, "awq with format marlin"),
        ({"quant_method": "awq", "bits": 8}, "awq with bits 8"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "llm-awq"),
        ({"quant_method": "awq", "group_size": 0}, r"quantization_config\.group_size must be a positive integer"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fp8 with fmt e5m2"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "fp8 with expert_dtype fp4"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size must be two positive integers"),
        ({"quant_method": "fp8", "modules_to_not_convert": "lm_head"}, "must be a list of names"),
        (compressed(format="nvfp4-pack-quantized"), "the format nvfp4-pack-quantized"),
        (compressed(format="marlin-24"), "the format marlin-24"),
        (compressed(format="dense"), "the format dense"),
        (compressed({"type": "float"}, format="mixed-precision"), "4-bit float"),
        (compressed({"num_bits": 3}), "3-bit int"),
        (compressed({"strategy": "tensor_group"}), "the strategy tensor_group"),
        (compressed({"actorder": "group"}), "activation order by g_idx"),
        (compressed({"actorder": True}), "activation order by g_idx"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), r"sparsity \(sparse-24-bitmask\)"),
        (compressed(transform_config={"config_groups": {"v": {"type": "hadamard"}}}), "rotations"),
        (compressed(ignore=["re:("]), "bad pattern"),
    ],
)
def test_a_scheme_that_is_not_supported_is_refused_by_name(config, message):
    with pytest.raises(mirjax.CheckpointError, match=message):
        family_of(Settings(LLAMA | {"quantization_config": config}))


def test_every_way_in_refuses_before_it_asks_for_a_weight(tiny, tmp_path, hub, capsys):
    folder = shutil.copytree(tiny, tmp_path / "gptq")
    edit_json(folder / "config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    name = hub.publish("someone/gptq", folder)
    calls = engine, mirjax.load_model, lambda name: mirjax.convert(name, tmp_path / "out")
    for call in (*calls, lambda name: engine(tiny, weights=name)):
        with pytest.raises(mirjax.CheckpointError, match="quantized with gptq, which is not supported"):
            call(name)
    assert main(["doctor", f"--model={name}"]) and "quantized with gptq" in "".join(capsys.readouterr())
    assert not any("safetensors" in request for request in hub.requests)


def modules_by_scheme(config, **values):
    settings = Settings(LLAMA | values | {"quantization_config": config})
    schemes = stored_schemes(settings, empty_model(settings))
    return {name.removeprefix("model.layers.").removesuffix(".weight"): scheme for name, scheme in schemes.items()}


def test_a_name_comes_before_a_pattern_and_a_pattern_before_a_class():
    groups = {
        "all": {"targets": ["Linear"], "weights": INT4 | {"symmetric": False}},
        "named": {"targets": [QUERY], "weights": {"num_bits": 8, "group_size": -1}},
        "attention": {"targets": ["re:.*self_attn"], "weights": {"type": "float", "num_bits": 8}},
    }
    found = modules_by_scheme(compressed(config_groups=groups, ignore=["lm_head", r"re:.*1\.mlp"]))
    assert found["0.self_attn.q_proj"] == Scheme("int8", 1, None)
    assert found["1.self_attn.q_proj"] == Scheme("fp8", None, None)
    assert found["0.mlp.up_proj"] == Scheme("int4", 1, 16, has_zeros=True)
    assert not {"lm_head", "1.mlp.up_proj"} & found.keys()


def test_a_listed_name_skips_whole_modules_however_the_text_model_is_nested():
    config = {"quant_method": "fp8", "modules_to_not_convert": ["gate", "model.language_model.layers.*.self_attn"]}
    text = LLAMA | {"model_type": "gemma3_text", "num_key_value_heads": 2, "quantization_config": config}
    found = modules_by_scheme(None, model_type="gemma3", text_config=text)
    assert {name.rpartition(".")[2] for name in found if "." in name} - {"embed_tokens"} == {
        f"{name}_proj" for name in ("gate", "up", "down")
    }


@pytest.fixture(scope="module")
def pairs(tiny, tmp_path_factory):
    new = tmp_path_factory.mktemp
    return {
        "fp8": make_fp8(tiny, new("fp8"), kept="lm_head|o_proj"),
        "awq": make_awq(tiny, new("awq")),
        "packed": make_compressed(tiny, new("packed"), INT4 | {"symmetric": False}),
    }


@pytest.mark.parametrize(
    ("name", "edit", "in_floats"),
    [
        ("fp8", {"modules_to_not_convert": []}, {"o_proj"}),
        ("fp8", {"modules_to_not_convert": ["mlp"]}, {"o_proj"}),
        ("packed", {"ignore": ["re:.*proj"]}, set()),
    ],
)
def test_the_files_overrule_a_sloppy_list_of_modules(pairs, tmp_path, name, edit, in_floats):
    edit_quantization(folder := shutil.copytree(pairs[name].quantized, tmp_path / "edited"), **edit)
    assert packed_modules(planned(folder)) == PROJECTIONS - in_floats
    assert_read_as(folder, pairs[name].twin)


@pytest.mark.parametrize(
    ("name", "config", "tensors", "message"),
    [
        ("fp8", {"weight_block_size": [32, 32]}, {}, "no scheme in config.json suits its tensors"),
        ("awq", {"group_size": 8}, {}, "no scheme in config.json suits its tensors"),
        ("awq", {"quant_method": "fp8", "version": None}, {}, "no scheme in config.json suits its tensors"),
        ("fp8", {}, {"remove": [f"{QUERY}.weight_scale_inv"]}, "q_proj.weight in .* has no scales"),
        ("packed", {}, {"remove": [f"{QUERY}.weight_zero_point"]}, "no scheme in config.json suits its tensors"),
        ("packed", {}, {"copy": {f"{QUERY}.weight_g_idx": f"{QUERY}.weight_shape"}}, "activation order by g_idx"),
        ("fp8", {}, {"copy": {"lm_head.weight_scale": f"{QUERY}.weight_scale_inv"}}, "belongs to no matrix"),
        ("awq", {}, {"copy": {"model.layers.0.mlp.act.scales": f"{QUERY}.scales"}}, "belongs to no matrix"),
    ],
)
def test_files_that_cannot_be_followed_are_refused_before_the_download(
    pairs, tmp_path, hub, name, config, tensors, message
):
    edit_quantization(folder := shutil.copytree(pairs[name].quantized, tmp_path / "edited"), **config)
    edit_tensors(folder, **tensors)
    with pytest.raises(mirjax.CheckpointError, match=message):
        engine(hub.publish("someone/model", folder))
    assert not hub.downloaded_weights


@pytest.mark.parametrize("name", ["fp8", "awq", "packed"])
def test_codes_are_never_read_as_floats_where_the_config_says_nothing(pairs, tmp_path, name):
    edit_json(
        (folder := shutil.copytree(pairs[name].quantized, tmp_path / "edited")) / "config.json", "quantization_config"
    )
    with pytest.raises(mirjax.CheckpointError, match=r"F8_E4M3, which is not supported|lacks the tensor"):
        engine(folder)


@pytest.mark.redundant
def test_a_config_that_understates_the_bits_is_caught(tiny, tmp_path):
    folder, _ = make_compressed(tiny, tmp_path, INT4 | {"num_bits": 8}, format="naive-quantized")
    edit_quantization(folder, **compressed(format="naive-quantized"))
    with pytest.raises(mirjax.CheckpointError, match="is in 4 bits, but its values need more"):
        mirjax.load_model(folder, progress=False)


def test_a_file_that_is_cut_off_is_named(pairs, tmp_path):
    path = shutil.copytree(pairs["fp8"].quantized, tmp_path / "edited") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(mirjax.CheckpointError, match="damaged or cut off"):
        engine(path.parent)


@pytest.mark.redundant
def test_convert_dequantises_a_multimodal_model_and_leaves_no_quantization_config(tmp_path):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    floats = make_checkpoint(tmp_path / "floats", "Gemma3", head_dim=16, vision_config=tower | {"image_size": 32})
    folder, twin = make_fp8(floats, tmp_path)
    config = json.loads((folder / "config.json").read_text())
    nested = config["text_config"] | {"quantization_config": config["quantization_config"]}
    edit_json(folder / "config.json", "quantization_config", text_config=nested)
    assert packed_modules(planned(folder)) == packed_modules(planned(folder, from_files=False)) == PROJECTIONS
    ours, theirs = (
        mirjax.convert(source, tmp_path / name, format="safetensors", progress=False)
        for name, source in {"ours": folder, "theirs": twin}.items()
    )
    for file in theirs.glob("model*"):
        assert (ours / file.name).read_bytes() == file.read_bytes()
    assert "quantization_config" not in (ours / "config.json").read_text()
