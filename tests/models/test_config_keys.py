"""Every key that transformers knows is read, or is listed here as harmless. A new release shows here what is new."""

import copy
import dataclasses
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from transformers import modeling_rope_utils

import mirjax
from mirjax.frontend import image_settings
from mirjax.models import Settings, model_config
from mirjax.models.registry import FAMILIES

LIBRARY = Path(transformers.__file__).parent
# The code through which every family's forward pass, KV cache and loading go.
SHARED_CODE = ("masking_utils", "cache_utils", "modeling_utils", "utils/generic", "utils/output_capturing")

HARMLESS = {
    "only training uses it": """attention_dropout attention_probs_dropout_prob classifier_dropout dropout_rate
        hidden_dropout_prob init_std initializer_factor initializer_range gradient_checkpointing router_aux_loss_coef
        pretraining_tp""",
    "it picks among ways to compute the same": """attn_implementation experts_implementation chunk_size_feed_forward
        compile_config distributed_config fusion_config number_of_conv_states use_cache""",
    "it shapes transformers' own return values": """output_attentions output_hidden_states output_router_logits
        return_dict tie_last_hidden_states""",
    "only a task's head uses it": "id2label label2id num_labels problem_type",
    "it describes the file": "name_or_path transformers_version",
    "it only marks padding, or tokens that the tokenizer adds": "bos_token_id pad_token_id sep_token_id",
    "the engine, the front end or the loader reads it": "dtype torch_dtype eos_token_id transformers_weights",
}
_NO_WINDOWS = "layer_types sliding_window"
_GEMMA_IMAGES = """mm_tokens_per_image boi_token_id boi_token_index eoi_token_id eoi_token_index image_token_id
    image_token_index image_size patch_size layer_norm_eps"""
_QWEN_VIDEO = "video_token_id vision_start_token_id vision_end_token_id"
HARMLESS_IN = {
    # Images and video are refused there.
    **dict.fromkeys(("gemma3", "gemma3_text"), _GEMMA_IMAGES),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), f"{_QWEN_VIDEO} sliding_window"),
    "qwen3_next": "sliding_window",
    # T5 overwrites `is_decoder`, and an encoder's head is not loaded.
    "t5": f"is_decoder {_NO_WINDOWS}",
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), f"embedding_size tie_word_embeddings {_NO_WINDOWS}"),
}
WINDOWS = {"use_sliding_window": True, "max_window_layers": 1}
# Each switches on all that its family reads only when it is on.
CONFIGS = {
    **{name: {} for name in ("llama", "mistral", "ministral", "gpt_oss", "qwen3_next", "gemma3_text")},
    "gemma3": {"text_config": {}},
    **{name: {} for name in ("t5", "bert", "roberta", "xlm-roberta")},
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), WINDOWS),
    **{name: {"text_config": {"vocab_size": 130000}, "scale_factor": 1} for name in ("idefics3", "smolvlm")},
    "qwen3_5": {"text_config": {}, "vision_config": {"out_hidden_size": 4096}},
    "qwen3_5_moe": {"text_config": {}, "vision_config": {"out_hidden_size": 2048}},
}


@pytest.fixture
def keys_read(monkeypatch):
    """Gives the keys that reading a config looks at, each after the path of its section."""
    seen, get = set(), Settings.get

    def spy(settings, name, default=None):
        seen.add(settings.path + name)
        return get(settings, name, default)

    def read(values):
        seen.clear()
        model_config(Settings(values))
        return set(seen)

    monkeypatch.setattr(Settings, "get", spy)
    return read


def harmless(model_type):
    return set(" ".join([*HARMLESS.values(), HARMLESS_IN.get(model_type, "")]).split())


def declared_keys(config):
    """A config class's fields, their aliases, and the older keys that it takes from its keyword arguments."""
    kind = type(config)
    source = inspect.getsource(kind) + inspect.getsource(transformers.PreTrainedConfig.__post_init__)
    taken = re.findall(r'kwargs\.(?:get|pop|setdefault)\(\s*"([a-z]\w*)"', source)
    return {field.name for field in dataclasses.fields(kind)} | {
        *kind.attribute_map,
        *kind.attribute_map.values(),
        *taken,
    }


def keys_in_code(path):
    """The keys that a file reads with `getattr` or `hasattr`, which need be no field of any class."""
    return set(re.findall(r'attr\(\s*[\w.]*config(?:\([^()]*\))?,\s*"([a-z]\w*)"', path.read_text(encoding="utf-8")))


def library_config(model_type):
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(CONFIGS[model_type]))


@pytest.mark.parametrize("model_type", CONFIGS)
def test_every_field_of_a_config_class_is_read_or_harmless(model_type, keys_read):
    config, read = library_config(model_type), keys_read({"model_type": model_type} | CONFIGS[model_type])
    sections = {"": config} | {f"{name}.": getattr(config, name) for name in config.sub_configs}
    if model_type == "gemma3":
        del sections["vision_config."]
    # In a nested config, the outer one names the class and ties the head.
    outer = {"architectures", "tie_word_embeddings", "is_encoder_decoder"}
    unread = set()
    for path, section in sections.items():
        old_rope = set() if hasattr(section, "rope_parameters") else {"rope_scaling", "rope_theta"}
        skipped = harmless(model_type) | old_rope | (outer if path else set())
        unread |= {path + key for key in declared_keys(section) - skipped} - read
    assert not unread


@pytest.mark.parametrize("model_type", CONFIGS)
def test_every_key_in_the_modelling_code_is_read_or_harmless(model_type, keys_read):
    folder = Path(inspect.getfile(type(library_config(model_type)))).parent
    modelling = folder / f"modeling_{folder.name}.py"
    keys = set(re.findall(r"config\.([a-z]\w*)\b(?![(\w])", modelling.read_text(encoding="utf-8")))
    for path in (modelling, *(LIBRARY / f"{name}.py" for name in SHARED_CODE)):
        keys |= keys_in_code(path)
    assert {"is_causal", "vocab_size"} <= keys
    read = {key.rpartition(".")[2] for key in keys_read({"model_type": model_type} | CONFIGS[model_type])}
    assert not keys - read - harmless(model_type) - {"text_config"}


def test_every_family_is_audited():
    names = {re.sub(r"[-_]|text", "", model_type) for model_type in CONFIGS}
    assert {re.sub(r"For.*|Model$|_", "", name).lower() for name in FAMILIES} == names


def test_every_rope_type_and_parameter_is_read_or_refused(keys_read):
    read, parameters = set(), {"factor": 2.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "mscale": 1.0}
    for kind in {"default", *modeling_rope_utils.ROPE_INIT_FUNCTIONS} - {"longrope"}:
        read |= keys_read({"model_type": "qwen3_5_text", "rope_parameters": parameters | {"rope_type": kind}})
    source = inspect.getsource(modeling_rope_utils)
    keys = {*modeling_rope_utils.RopeParameters.__annotations__}
    keys |= {*re.findall(r'rope_parameters(?:_dict)?(?:\[|\.get\()"([a-z]\w*)"', source)}
    assert keys - read == {"short_factor", "long_factor"}
    with pytest.raises(mirjax.CheckpointError, match="rope_type 'longrope' is not supported"):
        keys_read({"model_type": "llama", "rope_parameters": {"rope_type": "longrope"}})


@pytest.mark.parametrize(
    ("name", "options", "checked"),
    [
        ("Qwen2VL", image_settings._WHOLE, {"patch_size", "temporal_patch_size", "merge_size"}),
        ("Idefics3", image_settings._TILED, {"max_image_size"}),
        ("SmolVLM", image_settings._TILED, {"max_image_size"}),
    ],
)
def test_every_setting_of_an_image_processor_is_read_or_harmless(name, options, checked):
    """`_preprocess` takes by name all that a class acts on. The shared code before it only converts to RGB."""
    processor = getattr(transformers, f"{name}ImageProcessorPil")
    keys = set(inspect.signature(processor._preprocess).parameters) - {"self", "images", "kwargs"}
    keys |= (
        processor.valid_kwargs.__annotations__.keys()
        - transformers.processing_utils.ImagesKwargs.__annotations__.keys()
    )
    # Every tile has one size, so padding only fills up a batch.
    assert not keys - {*options, *checked, "do_resize"} - {"do_pad", "return_row_col_info", "return_tensors"}


@pytest.mark.redundant
def test_reading_a_config_does_not_import_transformers():
    program = (
        "import sys; from mirjax.models import Settings, model_config; "
        "model_config(Settings({'model_type': 'llama'})); assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
