"""Which files hold a checkpoint's weights, in the order that transformers looks for them."""

import os
import shlex
from typing import NoReturn

from mirjax.checkpoints.source import INDEX, MANIFEST, PICKLE, PICKLE_INDEX, SINGLE, WEIGHT_FILES, Source, is_inside
from mirjax.models import Settings
from mirjax.types.errors import CheckpointError

# Its arguments are a folder, the file to write there, and the pickles to read. `weights_only` runs none of their code.
_CONVERTER = (
    "import os, sys, torch, safetensors.torch as st; os.chdir(sys.argv[1]); "
    "st.save_file({k: v.clone().contiguous() for f in sys.argv[3:] "
    'for k, v in torch.load(f, "cpu", weights_only=True).items()}, sys.argv[2], {"format": "pt"})'
)
_OTHER_FORMATS = (".safetensors", ".gguf", ".msgpack", ".h5", ".onnx", ".pth", ".distcp")


class NoWeightsError(CheckpointError):
    """A checkpoint has its config files, but none of its weights."""


class OnlySettingsError(NoWeightsError):
    """A checkpoint has no weights file and no index of them. Its config is still enough to plan an engine."""


def weight_files(source: Source) -> list[str]:
    """The safetensors files to read, or just the manifest of a converted folder. No weight is downloaded."""
    chosen = _named_in_config(source) or next(filter(source.has, WEIGHT_FILES), None)
    if chosen is None:
        if other := next((file for file in source.files_in("") if file.endswith(_OTHER_FORMATS)), None):
            raise CheckpointError(
                f"{source.name} has {other}, but neither {SINGLE} nor {INDEX}; use the model's release in "
                "transformers' format, or name a safetensors file as transformers_weights in config.json"
            )
        raise OnlySettingsError(
            f"{source.name} lacks its weights file {SINGLE}, and has no {INDEX} either; "
            "save the model there with save_pretrained, or give its weights as `weights`"
        )
    files = _shards(source, chosen) if chosen.endswith(".index.json") else [chosen]
    if chosen in (PICKLE, PICKLE_INDEX):
        refuse_pickles(source, files, SINGLE)
    if missing := [file for file in files if not source.has(file)]:
        kind = NoWeightsError if missing == files else CheckpointError
        raise kind(f"{source.name} lacks its weights file {missing[0]}; {source.repair_advice(missing[0])}")
    return files


def refuse_pickles(source: Source, files: list[str], output: str) -> NoReturn:
    """Raises an error with a command that converts the pickles to the new safetensors file `output`."""
    folder, commands = str(source.folder), []
    if source.commit is not None:
        folder = _unused_folder(source.name.rpartition("/")[2] + "-safetensors")
        commands.append(["hf", "download", source.name, "--revision", source.commit, "--local-dir", folder])
    commands.append(["python", "-c", _CONVERTER, folder, output, *files])
    raise CheckpointError(
        f"{source.name} has its weights only in {files[0]}, a pickle, which mirjax does not read; "
        f"convert them where torch is installed, and then load {folder}:\n" + " && ".join(map(shlex.join, commands))
    )


def _named_in_config(source: Source) -> str | None:
    settings = Settings(source.read_json("config.json"))
    if (name := settings.get("transformers_weights")) is None:
        return None
    valid = isinstance(name, str) and name.endswith((".safetensors", ".safetensors.index.json")) and is_inside(name)
    settings.require("transformers_weights", valid, "a safetensors file or an index of them, inside the checkpoint")
    if source.has(name):
        return name
    if source.has(MANIFEST):
        return None  # The config was copied from the checkpoint that these weights were converted from.
    raise NoWeightsError(
        f"{source.name} lacks {name}, which transformers_weights in its config.json names; {source.repair_advice(name)}"
    )


def _shards(source: Source, index: str) -> list[str]:
    files = source.read_json(index).get("weight_map")
    if not isinstance(files, dict) or not files or not all(isinstance(file, str) for file in files.values()):
        advice = source.repair_advice(index)
        raise CheckpointError(f"{index} of {source.name} has no weight_map of names to files; {advice}")
    for file in files.values():
        if not is_inside(file):
            raise CheckpointError(f"{index} of {source.name} names {file}, outside the checkpoint; repair it")
    return sorted(set(files.values()))


def _unused_folder(name: str) -> str:
    folder, number = name, 1
    while os.path.lexists(folder):
        number += 1
        folder = f"{name}-{number}"
    return os.path.abspath(folder)
