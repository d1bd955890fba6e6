"""A large offline batch on an accelerator: full steps, and few returns to the host."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {"policy": "throughput", "max_num_batched_tokens": 4096, "decode_steps": 16, "preemption": "partial"}
    )
