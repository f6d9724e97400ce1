"""Which kind of store a URL names."""

from scalegnn.storage.objects import ObjectStore
from scalegnn.storage.redis_store import RedisStore
from scalegnn.storage.stores import WritableStore


def open_store(url: str, retry_seconds: float) -> WritableStore:
    if url.lower().startswith(("redis://", "rediss://", "valkey://", "valkeys://")):
        return RedisStore(url, retry_seconds)
    return ObjectStore(url, retry_seconds)
