"""Many long conversations: short steps, and a host tier for the turns that the device cannot keep."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict({"policy": "latency", "decode_steps": 2, "host_pages": 1024, "max_conversations": 256})
