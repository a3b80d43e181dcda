"""What a gateway remembers of the prompts it has tokenised and hashed, so that a later turn pays only for its end."""

import hashlib
import threading
from collections import defaultdict

from cachetools import LRUCache

_ENTRY_BYTES = 300
"""What Python adds to each value, with its key."""


class Memo:
    """Remembers results under a digest of their input, for one tenant and scope. Any thread may call it."""

    def __init__(self, entries: "LRUCache[bytes, bytes]", lock: threading.Lock, scope: bytes) -> None:
        self._entries = entries
        self._lock = lock
        self._scope = scope

    def key(self, kind: bytes, content: bytes) -> bytes:
        """`kind` keeps the keys of different computations apart."""
        return hashlib.sha256(self._scope + kind + content).digest()

    def get(self, key: bytes) -> bytes | None:
        with self._lock:
            return self._entries.get(key)

    def put(self, key: bytes, value: bytes) -> None:
        with self._lock:
            if _size(value) <= self._entries.maxsize:
                self._entries[key] = value


def _size(value: bytes) -> int:
    return len(value) + _ENTRY_BYTES


class TokenCache:
    """Holds the memos' entries, with a budget for each tenant so that none can evict another's."""

    def __init__(self, bytes_per_tenant: int) -> None:
        self._tenants: defaultdict[str, LRUCache[bytes, bytes]] = defaultdict(lambda: LRUCache(bytes_per_tenant, _size))
        self._lock = threading.Lock()

    def memo(self, tenant: str, *scope: object) -> Memo:
        """Nothing is shared between tenants or scopes, so no one can time another's prompts."""
        scope_digest = hashlib.sha256(repr(scope).encode()).digest()
        return Memo(self._tenants[tenant], self._lock, scope_digest)

    def forget(self, tenant: str) -> None:
        self._tenants.pop(tenant, None)
