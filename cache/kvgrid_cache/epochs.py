"""Clears. Each has a scope, which is a tier, a tenant or a model, and voids that scope's older chunks."""

from kvgrid_cache.chunk import Chunk, Tier

Epochs = dict[str, int]
"""When each scope was last cleared, in microseconds since 1970."""


def tenant_scope(tag: bytes) -> str:
    return f"tenant:{tag.hex()}"


def model_scope(tag: bytes) -> str:
    return f"model:{tag.hex()}"


def is_cleared(chunk: Chunk, tier: Tier, epochs: Epochs) -> bool:
    if not epochs:
        return False
    return any(
        chunk.epoch < epochs.get(scope, 0) for scope in (tier, tenant_scope(chunk.tenant), model_scope(chunk.model))
    )


def last_purge(epochs: Epochs) -> int:
    """When a tenant was last cleared. Its bytes must then leave the drives, and not just be forgotten."""
    return max((epoch for scope, epoch in epochs.items() if scope.startswith(tenant_scope(b""))), default=0)
