"""sentence-transformers folders, saved by that library, and the library as their judge."""

import inspect
import json

from support.checkpoints import edit_json, randomize
from support.judge import needs_torch


@needs_torch
def save_sentence_model(folder, base, pooling="mean", layers=(), *, include_prompt=True, transformer=None, **model):
    """Each of `layers` is a module's name and its arguments. `transformer` has those of the first module."""
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    first = modules.Transformer(str(base), **transformer or {})
    first.tokenizer.pad_token = first.tokenizer.eos_token
    built = [first, modules.Pooling(first.get_embedding_dimension(), pooling, include_prompt)]
    for seed, (name, arguments) in enumerate(layers):
        if "activation_function" in arguments:
            arguments = arguments | {"activation_function": getattr(torch.nn, arguments["activation_function"])()}
        built.append(randomize(getattr(modules, name)(**arguments), seed))
    SentenceTransformer(modules=built, device="cpu", **model).save(str(folder), create_model_card=False)
    return folder


def as_older_layout(folder, pooling, **transformer):
    """Rewrites a folder as releases before 5 saved it, which is how most published models are."""
    modules = json.loads((folder / "modules.json").read_text())
    for module in modules:
        module["type"] = f"sentence_transformers.models.{module['type'].rpartition('.')[2]}"
        if module["type"].endswith("Normalize"):
            (folder / module["path"] / "config.json").unlink()
        if module["type"].endswith("Dense"):
            edit_json(folder / module["path"] / "config.json", "module_input_name", "module_output_name")
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling" / "config.json").write_text(json.dumps({"word_embedding_dimension": 48} | pooling))
    (folder / "sentence_bert_config.json").write_text(json.dumps(transformer))
    edit_json(folder / "config_sentence_transformers.json", "model_type")
    return folder


@needs_torch
def encode(folder, texts, **options):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu").encode(texts, **options)


@needs_torch
def activate(names, values):
    import torch

    return {name: getattr(torch.nn, name)()(torch.tensor(values)).numpy() for name in names}


@needs_torch
def library_fields(base):
    """The keys that each module's config may have, the pooling modes and their flags, and the whole model's keys."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules
    from sentence_transformers.sentence_transformer.modules import pooling

    not_in_json = {"self", "model_name_or_path", "init_weight", "init_bias"}
    keys = {}
    for name in ("Transformer", "Pooling", "Dense", "LayerNorm", "Normalize", "Dropout"):
        module = getattr(modules, name)
        keys[name] = {*module.config_keys, *module.config_key_renames, *inspect.signature(module.__init__).parameters}
        keys[name] -= not_in_json
    model = SentenceTransformer(str(base), device="cpu", truncate_dim=4)
    return {
        "modules": keys,
        "modes": set(modules.Pooling.POOLING_MODES),
        "flags": dict(pooling._LEGACY_POOLING_MODE_KWARGS),
        "model": set(model._get_model_config()),
        "processing": set(modules.Transformer._VALID_PROCESSING_KWARGS_KEYS),
    }
