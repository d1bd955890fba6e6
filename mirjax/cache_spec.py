"""What a model's layers remember, and the pools of pages that an engine keeps it in."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    """`layers` attention layers that each see the latest `window` tokens, or all, and the first `keep_tokens`."""

    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    keep_tokens: int = 0

    @property
    def values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim
