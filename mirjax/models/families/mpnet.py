"""MPNet (arXiv 2004.09297): RoBERTa with no token types, and with T5's relative position bias in every layer."""

import dataclasses

from jaxtyping import Array, Float

from mirjax.models.axes import Axis
from mirjax.models.families.bert import AttentionNames, Bert, BertConfig, read_encoder
from mirjax.models.families.t5 import distance_buckets
from mirjax.models.model import Family
from mirjax.models.settings import Settings
from mirjax.models.weight import Scope

# transformers fixes these, whatever the config says.
_PAD_TOKEN, _BUCKETS, _MAX_DISTANCE = 1, 32, 128


@dataclasses.dataclass(frozen=True, kw_only=True)
class MPNetConfig(BertConfig):
    """`bias_rows` is the size of the stored table of relative biases, of which the first 32 are used."""

    bias_rows: int


def read(settings: Settings) -> MPNetConfig:
    shared = read_encoder(settings, default_vocab_size=30527, token_types=0, pad_token=_PAD_TOKEN)
    rows = settings.integer("relative_attention_num_buckets", _BUCKETS)
    settings.require("relative_attention_num_buckets", rows >= _BUCKETS, f"at least {_BUCKETS}")
    return MPNetConfig(**vars(shared), bias_rows=rows)


class MPNet(Bert):
    config: MPNetConfig
    attention_names = AttentionNames("attn", ("q", "k", "v"), "attn.o", "LayerNorm")

    def setup(self, scope: Scope) -> None:
        shape = self.config.bias_rows, Axis("heads", self.config.heads)
        self.bias_table = scope.weight({"encoder.relative_attention_bias.weight": shape})

    @property
    def body_prefix(self) -> str:
        return "mpnet."

    def relative_bias(self) -> Float[Array, "heads distances"]:
        return self.bias_table[...][distance_buckets(_BUCKETS, _MAX_DISTANCE, causal=False)].T


ARCHITECTURES = {"MPNetModel": Family(read, MPNet)}
