"""Puts together the cache for a config's pools."""

from mirjax.config import ResolvedConfig
from mirjax.kv_cache.encoded import EncodedCache
from mirjax.kv_cache.full import FullCache
from mirjax.kv_cache.interface import Cache
from mirjax.kv_cache.pools import Kind
from mirjax.kv_cache.recurrent import RecurrentCache
from mirjax.kv_cache.trail import Trail
from mirjax.kv_cache.window import WindowPool
from mirjax.kv_cache.windowed import WindowedCache


def empty_cache(config: ResolvedConfig, fingerprint: bytes) -> Cache:
    """Each kind wraps those before it, in the order of the pools."""
    cache: Cache = (FullCache if config.pools_of(Kind.FULL) else Trail).empty(config, fingerprint)
    if windows := tuple(WindowPool.empty(config, spec) for spec in config.pools_of(Kind.WINDOW)):
        cache = WindowedCache(cache, windows, config.max_checkpoints != 0)
    for spec in config.pools_of(Kind.RECURRENT):
        cache = RecurrentCache.empty(config, spec, cache)
    for spec in config.pools_of(Kind.FEATURES, Kind.CROSS):
        cache = EncodedCache.empty(config, spec, cache)
    return cache
