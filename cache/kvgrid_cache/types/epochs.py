"""Clears. Each has a scope, which is a tier, a tenant or a model, and voids that scope's older chunks."""

import re
from collections.abc import Callable

from kvgrid_cache.types.chunk import Chunk, Tier

Epochs = dict[str, int]
"""When each scope was last cleared, in microseconds since 1970."""
_TAG = "[0-9a-f]{16}"


def tenant_scope(tag: bytes) -> str:
    return f"tenant:{tag.hex()}"


def model_scope(tag: bytes) -> str:
    return f"model:{tag.hex()}"


def cleared_by(epochs: Epochs, tier: Tier) -> Callable[[Chunk], bool]:
    """Tells whether a chunk in `tier` is void."""
    floor, tenants, models = epochs.get(tier, 0), _by_tag(epochs, tenant_scope), _by_tag(epochs, model_scope)
    return lambda chunk: chunk.epoch < max(floor, tenants.get(chunk.tenant, 0), models.get(chunk.model, 0))


def purges(epochs: Epochs) -> int:
    """Grows with every clear of a tenant, whose bytes must then leave the drives and not just be forgotten."""
    return sum(_by_tag(epochs, tenant_scope).values())


def _by_tag(epochs: Epochs, scope_of: Callable[[bytes], str]) -> dict[bytes, int]:
    kind = scope_of(b"")
    return {
        bytes.fromhex(scope[len(kind) :]): epoch for scope, epoch in epochs.items() if re.fullmatch(kind + _TAG, scope)
    }
