"""The ways in which a model can be split, as the named axes of its weights allow."""

import numpy as np

from mirjax.models.axes import BY_GROUP, BY_TENSOR, RULES, Cutting, Uneven
from mirjax.models.families.bert import Bert, BertConfig
from mirjax.models.families.t5 import T5, T5Config
from mirjax.models.layers.decoder import Decoder
from mirjax.models.settings import ModelConfig
from mirjax.models.weight import weights_of

Config = ModelConfig | T5Config | BertConfig
_MODELS = {ModelConfig: Decoder, T5Config: T5, BertConfig: Bert}


def tensor_sizes(config: Config) -> list[int]:
    return _sizes(config, BY_TENSOR)


def expert_sizes(config: Config) -> list[int]:
    return _sizes(config, BY_GROUP)


def _sizes(config: Config, cutting: Cutting) -> list[int]:
    build = next(build for kind, build in _MODELS.items() if isinstance(config, kind))
    model = build(config, np.dtype(np.float32), scan_layers=True)
    axes = {axis for weight in weights_of(model) for axis in weight.layout.axes if axis.cutting is cutting}
    most = min((axis.count for axis in axes if RULES[axis.name][1] is Uneven.REFUSED), default=1)
    return [ways for ways in range(1, most + 1) if all(axis.allows(ways) for axis in axes)]
