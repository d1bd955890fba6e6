"""What a model's layers remember. The engine groups them into pools of pages."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    """`layers` attention layers that each see the latest `window` tokens, or all."""

    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None

    @property
    def values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim
