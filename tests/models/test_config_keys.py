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

from mirjax.frontend import image_settings
from mirjax.models import Settings, model_config
from mirjax.models.architectures import family_name
from mirjax.models.registry import FAMILIES

LIBRARY = Path(transformers.__file__).parent
# The code through which every family's forward pass, KV cache and loading go.
SHARED_CODE = ("masking_utils", "cache_utils", "modeling_utils", "utils/generic", "utils/output_capturing")

HARMLESS = {
    "only training uses it": """attention_dropout attention_probs_dropout_prob classifier_dropout dropout_rate
        hidden_dropout_prob init_std initializer_factor initializer_range gradient_checkpointing router_aux_loss_coef
        pretraining_tp attn_pdrop embd_pdrop resid_pdrop hidden_dropout router_jitter_noise""",
    "it picks among ways to compute the same": """attn_implementation experts_implementation chunk_size_feed_forward
        compile_config distributed_config fusion_config number_of_conv_states use_cache reorder_and_upcast_attn""",
    "it shapes transformers' own return values": """output_attentions output_hidden_states output_router_logits
        return_dict tie_last_hidden_states""",
    "only a head's loss uses it, or the head's own shape tells it": "label2id num_labels problem_type",
    "only GPT-2's multiple-choice head uses it": """summary_activation summary_first_dropout summary_last_dropout
        summary_proj_to_labels summary_type summary_use_proj""",
    "it describes the file": "name_or_path transformers_version",
    "it only marks tokens that the tokenizer adds": "bos_token_id sep_token_id",
    "`classify` reads it": "id2label pad_token_id",
    "the engine, the front end or the loader reads it": "dtype torch_dtype eos_token_id transformers_weights",
}
_NO_WINDOWS = "layer_types sliding_window"
_GEMMA_IMAGES = """mm_tokens_per_image boi_token_id boi_token_index eoi_token_id eoi_token_index image_token_id
    image_token_index image_size patch_size layer_norm_eps"""
_GEMMA_SOUND = "audio_config audio_token_id boa_token_id eoa_token_id eoa_token_index"
_QWEN_VIDEO = "video_token_id vision_start_token_id vision_end_token_id"
HARMLESS_IN = {
    # Images and video are refused there.
    **dict.fromkeys(("gemma3", "gemma3_text"), _GEMMA_IMAGES),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), f"{_QWEN_VIDEO} sliding_window"),
    **dict.fromkeys(
        ("gemma4", "gemma4_text", "gemma4_unified"), f"{_GEMMA_IMAGES} {_GEMMA_SOUND} video_token_id standardize"
    ),
    "mistral3": """image_token_id image_token_index multimodal_projector_bias projector_hidden_act spatial_merge_size
        vision_feature_layer""",
    "qwen3_next": "sliding_window",
    # No code reads it.
    "gpt_neox": "is_decoder",
    # The layers for multi-token prediction are not loaded.
    "deepseek_v3": "num_mtp_layers num_nextn_predict_layers",
    # T5 overwrites `is_decoder`, and an encoder's LM head is not loaded.
    "t5": f"is_decoder {_NO_WINDOWS}",
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "mpnet"), f"embedding_size tie_word_embeddings {_NO_WINDOWS}"),
}
WINDOWS = {"use_sliding_window": True, "max_window_layers": 1}
_GEMMA4 = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8}
# Each switches on all that its family reads only when it is on.
CONFIGS = {
    **{name: {} for name in ("llama", "mistral", "ministral", "gpt_oss", "qwen3_next", "gemma3_text")},
    **{name: {} for name in ("gpt2", "gpt_neox", "olmo2", "olmo3", "phi3", "mixtral", "ministral3", "gemma2")},
    **{name: {"text_config": {}} for name in ("gemma3", "mistral3", "gemma4_unified")},
    "smollm3": WINDOWS | {"sliding_window": 8},
    "gemma4_text": _GEMMA4,
    "gemma4": {"text_config": _GEMMA4},
    "deepseek_v2": {"topk_method": "group_limited_greedy", "n_group": 8, "topk_group": 2, "num_experts_per_tok": 2},
    "deepseek_v3": {},
    **{name: {} for name in ("t5", "bert", "roberta", "xlm-roberta", "mpnet")},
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


def keys_in_code(source):
    """The keys that some code reads with `getattr` or `hasattr`, which need be no field of any class."""
    return set(re.findall(r'attr\(\s*[\w.]*config(?:\([^()]*\))?,\s*"([a-z]\w*)"', source))


def modelling_code(model_type):
    """A family's file, without Gemma 4's towers. Mistral 3 has its text model in another file."""
    config = library_config("ministral3" if model_type == "mistral3" else model_type)
    folder = Path(inspect.getfile(type(config))).parent
    classes = re.split(r"^(?=class )", (folder / f"modeling_{folder.name}.py").read_text(encoding="utf-8"), flags=re.M)
    return "".join(
        each for each in classes if not re.match("class Gemma4(Unified)?(Audio|Vision|Multimodal|Clippable)", each)
    )


def library_config(model_type):
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(CONFIGS[model_type]))


@pytest.mark.parametrize("model_type", CONFIGS)
def test_every_field_of_a_config_class_is_read_or_harmless(model_type, keys_read):
    config, read = library_config(model_type), keys_read({"model_type": model_type} | CONFIGS[model_type])
    sections = {"": config} | {f"{name}.": getattr(config, name) for name in config.sub_configs}
    if model_type in ("gemma3", "gemma4", "gemma4_unified", "mistral3"):  # Their towers are not run.
        sections = {path: sections[path] for path in ("", "text_config.")}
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
    modelling = modelling_code(model_type)
    keys = set(re.findall(r"config\.([a-z]\w*)\b(?![(\w])", modelling)) | keys_in_code(modelling)
    for name in SHARED_CODE:
        keys |= keys_in_code((LIBRARY / f"{name}.py").read_text(encoding="utf-8"))
    assert {"is_causal", "vocab_size"} <= keys
    read = {key.rpartition(".")[2] for key in keys_read({"model_type": model_type} | CONFIGS[model_type])}
    unread = keys - read - harmless(model_type) - {"text_config"}
    assert not unread


def test_every_family_is_audited():
    names = {re.sub(r"[-_]|text", "", model_type) for model_type in CONFIGS}
    assert {family_name(name).replace("_", "").lower() for name in FAMILIES} == names


def test_every_rope_type_and_parameter_is_read(keys_read):
    read, parameters = set(), {"factor": 2.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "mscale": 1.0}
    parameters |= dict.fromkeys(("short_factor", "long_factor"), [1.0] * 32)
    for kind in {"default", *modeling_rope_utils.ROPE_INIT_FUNCTIONS}:
        read |= keys_read({"model_type": "qwen3_5_text", "rope_parameters": parameters | {"rope_type": kind}})
    source = inspect.getsource(modeling_rope_utils)
    keys = {*modeling_rope_utils.RopeParameters.__annotations__}
    keys |= {*re.findall(r'rope_parameters(?:_dict)?(?:\[|\.get\()"([a-z]\w*)"', source)}
    assert not keys - read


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
