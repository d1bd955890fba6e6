"""Puts together the cache for a config's pools."""

from mirjax.cache.full import FullCache
from mirjax.cache.interface import Cache
from mirjax.cache.trail import Trail
from mirjax.cache.window import WindowPool
from mirjax.cache.windowed import WindowedCache
from mirjax.config import ResolvedConfig


def empty_cache(config: ResolvedConfig, fingerprint: bytes) -> Cache:
    windows = tuple(WindowPool.empty(config, spec) for spec in config.pools if spec.window is not None)
    base = (FullCache if config.pools[0].window is None else Trail).empty(config, fingerprint)
    return WindowedCache(base, windows, config.max_checkpoints != 0) if windows else base
