"""A few requests at a time in little memory, with text that streams smoothly."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict({"cache_bytes": 256 << 20, "max_num_seqs": 8, "max_num_batched_tokens": 256, "decode_steps": 2})
