"""Quantised copies of a checkpoint in floats, each with a twin that its format's own library has dequantised.

FP8 is written and read by transformers, compressed-tensors by that library, and AWQ by AutoAWQ.
"""

import importlib.util
import json
import re
import shutil
import sys
import types
from pathlib import Path
from typing import NamedTuple

from support.checkpoints import edit_json
from support.judge import needs_torch

# The matrices that publishers leave in floats.
KEPT = r"lm_head|\.(gate|shared_expert_gate|in_proj_[ab]+|router\.proj)$"
_TABLES = re.compile(r"embed_tokens|position_embedding|pos_embed")


class Pair(NamedTuple):
    quantized: Path
    twin: Path


def _linears(source):
    """All the tensors, and the names of the linear modules among them."""
    from safetensors.torch import load_file

    tensors = load_file(source / "model.safetensors")
    matrices = (name for name, tensor in tensors.items() if tensor.ndim == 2 and name.endswith(".weight"))
    return tensors, [name.removesuffix(".weight") for name in matrices if not _TABLES.search(name)]


def _saved(source, folder, quantized, twin):
    from safetensors.torch import save_file

    pair = Pair(folder / "quantized", folder / "twin")
    for copy, tensors in zip(pair, (quantized, twin), strict=True):
        shutil.copytree(source, copy)
        tensors = {name: tensor.detach().clone().contiguous() for name, tensor in tensors.items()}
        save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    return pair


@needs_torch
def make_fp8(source, folder, block=(16, 16), *, kept=KEPT, scale="weight_scale_inv", fused=False, **config):
    """`block` is None for scales by tensor, and "channel" for those. `fused` stacks the experts, as transformers does.

    transformers takes only whole blocks, so a matrix is padded for it, and cut again.
    """
    import torch
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    twin, modules = _linears(source)
    skipped = [module for module in modules if re.search(kept, module)]
    quantized = dict(twin)
    for module in (module for module in modules if module not in skipped):
        name = f"{module}.weight"
        rows, columns = twin[name].shape
        sides = {None: (rows, columns), "channel": (1, columns)}.get(block, block)
        settings = FineGrainedFP8Config(weight_block_size=sides, scale_fmt=config.get("scale_fmt", "float"))
        library = types.SimpleNamespace(quantization_config=settings)
        padded = torch.nn.functional.pad(twin[name], (0, -columns % sides[1], 0, -rows % sides[0]))
        codes, scales = Fp8Quantize(library).convert({name: padded}).values()
        if block is None:  # As Mistral stores them.
            scales, quantized[f"{module}.activation_scale"] = scales.reshape(()).bfloat16(), torch.tensor(0.1)
        values = Fp8Dequantize(library).convert({"weight": codes, "weight_scale_inv": scales.float()})["weight"]
        quantized |= {name: codes[:rows, :columns], f"{module}.{scale}": scales}
        twin[name] = values[:rows, :columns]
    if fused:
        _fuse_experts(quantized, scale)
    pair = _saved(source, folder, quantized, twin)
    stated = {"weight_block_size": block if isinstance(block, tuple) else None, "modules_to_not_convert": skipped}
    edit_json(pair.quantized / "config.json", quantization_config={"quant_method": "fp8", **stated, **config})
    return pair


def _fuse_experts(tensors, scale):
    import torch

    for prefix in {name.partition(".experts.")[0] + ".experts" for name in tensors if ".experts." in name}:
        count = sum(name.startswith(prefix) and name.endswith("down_proj.weight") for name in tensors)
        for fused, parts in {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.items():
            for suffix in ("weight", scale):
                experts = [
                    torch.cat([torch.atleast_2d(tensors.pop(f"{prefix}.{number}.{part}.{suffix}")) for part in parts])
                    for number in range(count)
                ]
                tensors[f"{prefix}.{fused}{suffix.removeprefix('weight')}"] = torch.stack(experts)


@needs_torch
def make_compressed(source, folder, *groups, ignore=(f"re:.*({KEPT})",), format=None, tables=False):
    """Each group has the library's arguments for weights, and any `targets` and `input_activations`."""
    import torch
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, QuantizationStatus, apply_quantization_config

    tensors, modules = _linears(source)
    model = torch.nn.Module()
    for name in [*modules, *(["model.embed_tokens"] if tables else [])]:
        parent, (*path, last) = model, name.split(".")
        for step in path:
            if step not in parent._modules:
                parent.add_module(step, torch.nn.Module())
            parent = parent._modules[step]
        rows, columns = (weight := tensors.pop(f"{name}.weight")).shape
        module = torch.nn.Linear(columns, rows, bias=False) if name in modules else torch.nn.Embedding(rows, columns)
        module.weight.data = weight
        parent.add_module(last, module)

    schemes = {}
    for number, weights in enumerate(map(dict, groups)):
        others = {"targets": weights.pop("targets", ["Linear"]), "input_activations": weights.pop("inputs", None)}
        schemes[f"group_{number}"] = {"weights": weights, **others}
    apply_quantization_config(
        model, QuantizationConfig(config_groups=schemes, ignore=list(ignore)), show_progress=False
    )
    for module in model.modules():
        if hasattr(module, "quantization_scheme"):
            _calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model, format)
    compressor.compress_model(model)
    quantized = tensors | {name: tensor.clone() for name, tensor in model.state_dict().items()}
    compressor.decompress_model(model)
    twin = tensors | {name: tensor for name, tensor in model.state_dict().items() if name.endswith(".weight")}
    pair = _saved(source, folder, quantized, twin)
    compressor.quantization_config.quantization_status = QuantizationStatus.COMPRESSED
    compressor.update_config(pair.quantized)
    return pair


def _calibrate(module):
    """Sets the scales from each block's extremes, as the observers of llm-compressor would."""
    import torch
    from compressed_tensors.quantization.utils import calculate_qparams

    args, (rows, columns) = module.quantization_scheme.weights, module.weight.shape
    sides = {"tensor": (rows, columns), "channel": (1, columns), "group": (1, args.group_size)}
    height, width = sides.get(args.strategy, args.block_structure)
    padded = torch.nn.functional.pad(module.weight.data, (0, -columns % width, 0, -rows % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
    for parameter, values in zip((module.weight_scale, module.weight_zero_point), found, strict=True):
        parameter.data = values.reshape(parameter.shape).to(parameter.dtype)


@needs_torch
def make_awq(source, folder, group=16, *, kept=KEPT):
    """Scales are in float16, as AutoAWQ stores them. The twin has their exact products, in float32."""
    import torch

    # The package's own `__init__` imports model classes that transformers no longer has.
    sys.modules.setdefault("awq", importlib.util.module_from_spec(importlib.util.find_spec("awq")))
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    twin, modules = _linears(source)
    skipped = [module for module in modules if re.search(kept, module)]
    quantized = dict(twin)
    for module in (module for module in modules if module not in skipped):
        rows, columns = (weight := quantized.pop(f"{module}.weight")).shape
        # The library packs outputs only in multiples of 32, so some are repeated for it, and cut again.
        groups = weight.float()[torch.arange(rows + -rows % 32) % rows].unflatten(1, (-1, group))
        low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        scales = ((high - low) / 15).half().float()
        zeros = (-low / scales).round().clamp(0, 15)
        linear = torch.nn.Linear(columns, len(groups), bias=False)
        linear.weight.data = ((((groups / scales).round() + zeros).clamp(0, 15) - zeros) * scales).flatten(1)
        packed = WQLinear_GEMM.from_linear(linear, 4, group, scales=scales[..., 0].T, zeros=zeros[..., 0].T)
        codes, zeros, scales = packed.qweight[:, : rows // 8], packed.qzeros[:, : rows // 8], packed.scales[:, :rows]
        quantized |= {f"{module}.qweight": codes, f"{module}.qzeros": zeros, f"{module}.scales": scales}
        twin[f"{module}.weight"] = dequantize_gemm(codes, zeros, scales.float(), 4, group).T
    pair = _saved(source, folder, quantized, twin)
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}
    edit_json(pair.quantized / "config.json", quantization_config=config | {"modules_to_not_convert": skipped})
    return pair


def edit_quantization(folder, **values):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=config | values)


@needs_torch
def edit_tensors(folder, remove=(), copy=None):
    """`copy` maps each new name to a tensor that the file has. NumPy could not read those in FP8."""
    from safetensors.torch import load_file, save_file

    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors |= {new: tensors[old].clone() for new, old in (copy or {}).items()}
    save_file({name: tensor for name, tensor in tensors.items() if name not in remove}, folder / "model.safetensors")
