"""What a model's layers remember. The runtime turns this into arrays; the scheduler never sees it."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class FullAttentionSpec:
    """`layers` attention layers that each keep K and V for every token."""

    layers: int
    heads: int
    kv_heads: int
    head_dim: int

    @property
    def values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim
