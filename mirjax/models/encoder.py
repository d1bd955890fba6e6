"""What the engine needs of a model that only embeds."""

from typing import Any

from flax import nnx
from jaxtyping import Array, Int

from mirjax.config.parallel import Split
from mirjax.models.layers import Hidden, MoeBackend
from mirjax.models.weight import bytes_of

Segments = Int[Array, " segments"]


class Encoder(nnx.Module):
    """Reads whole texts, packed end to end. It keeps no KV cache, and has no head."""

    config: Any
    split: Split
    cache_specs: tuple[()] = ()

    def stored_name(self, name: str) -> str:
        """The name that the model knows a checkpoint's tensor by."""
        raise NotImplementedError

    def public_name(self, name: str) -> str:
        return name

    @property
    def weight_bytes(self) -> int:
        return bytes_of(self)

    def encode(
        self,
        tokens: Int[Array, " tokens"],
        positions: Int[Array, " tokens"],
        starts: Segments,
        lens: Segments,
        moe_backend: MoeBackend | None = None,
    ) -> Hidden:
        """The last hidden state of texts that each count `positions` from 0. The rows of padding mean nothing."""
        raise NotImplementedError
