"""Maps tensor names, as trainers save them, to the names that a model uses."""

import re
from collections.abc import Callable

from mirjax.models import Model

Rename = Callable[[str], str]

# torch.compile, FSDP and activation checkpointing wrap any module.
_INNER_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_orig_module|_original_module|_forward_module|_fsdp_wrapped_module|_fpw_module"
    r"|_checkpoint_wrapped_module)\."
)
# DistributedDataParallel, peft, TRL's value head and sentence-transformers wrap the whole model.
_OUTER_WRAPPERS = re.compile(r"^(module\.|base_model\.model\.|pretrained_model\.|0\.(auto_)?model\.)+")
_EXTRA_PREFIX = re.compile(
    r"^(model\.|transformer\.)+(?=(model|lm_head|shared|encoder|decoder|embeddings|pooler|bert|roberta|mpnet|cls)\.)"
)
_MISSING_PREFIX = re.compile(r"^(?=(visual|vision_model|connector)\.)")
_TOWER_NESTING = re.compile(r"^model\.|(?<=vision_tower\.)vision_model\.")
_UNLOADED = re.compile(
    r"^(model\.)?(vision_tower|multi_modal_projector|visual|vision_model|connector|mtp)\."
    r"|^(model\.)?(audio_tower|embed_vision|embed_audio|vision_embedder)\."
    r"|^(unused|pooler|cls\.predictions|cls\.seq_relationship)\.|^lm_head\.(dense|layer_norm|decoder)\."
    r"|\.(inv_freq|position_ids|token_type_ids)$"
)


def unwrapped(name: str) -> str:
    """The name without the modules that a trainer wrapped the model or its layers in."""
    return _OUTER_WRAPPERS.sub("", _INNER_WRAPPERS.sub("", name))


def model_name(name: str, rename: Rename) -> str:
    """The name that a model knows a stored tensor by. `rename` is its family's `stored_name`.

    As in transformers, the prefix of the base model may be missing, or be there once too often.
    """
    known = rename(unwrapped(name))
    mended = _MISSING_PREFIX.sub("model.", _EXTRA_PREFIX.sub("", known))
    return known if mended == known else rename(mended)


def classifier_names(model: Model) -> dict[str, str]:
    """The tensors of the model's classifier head: each one's name in a `Catalogue`, and in its `ClassifierSpec`."""
    return {model_name(name, model.stored_name): name for name in model.classifier_spec.names}


def unnested(name: str) -> str:
    """The name without the prefixes by which releases of transformers differ in nesting a vision tower."""
    return _TOWER_NESTING.sub("", name)


def is_unloaded(name: str) -> bool:
    """Whether a tensor that the model does not load is harmless: a buffer, or in a part that no output depends on."""
    return _UNLOADED.search(name) is not None
