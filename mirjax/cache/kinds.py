"""Puts together the cache for a config's pools."""

from mirjax.cache.encoded import EncodedCache
from mirjax.cache.full import FullCache
from mirjax.cache.interface import Cache
from mirjax.cache.recurrent import RecurrentCache
from mirjax.cache.trail import Trail
from mirjax.cache.window import WindowPool
from mirjax.cache.windowed import WindowedCache
from mirjax.config import ResolvedConfig
from mirjax.pools import Kind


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
