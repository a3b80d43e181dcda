"""Clears. Each has a scope, which is a tier, a tenant or a model, and voids that scope's older chunks."""

import re
from collections.abc import Callable

from kvgrid_cache.types.chunk import Chunk, Tier

Epochs = dict[str, int]
"""When each scope was last cleared, in microseconds since 1970."""
_TENANT_PREFIX = "tenant:"
_MODEL_PREFIX = "model:"
_TAG_PATTERN = "[0-9a-f]{16}"


def tenant_scope(tag: bytes) -> str:
    return _TENANT_PREFIX + tag.hex()


def model_scope(tag: bytes) -> str:
    return _MODEL_PREFIX + tag.hex()


def newer_epochs(epochs: Epochs, known: Epochs) -> Epochs:
    """The clears in `epochs` that came after those in `known`."""
    return {scope: epoch for scope, epoch in epochs.items() if epoch > known.get(scope, 0)}


def cleared_by(epochs: Epochs, tier: Tier) -> Callable[[Chunk], bool]:
    """Returns a function that tells whether a chunk in `tier` is void."""
    tier_epoch = epochs.get(tier, 0)
    tenant_epochs = _by_tag(epochs, _TENANT_PREFIX)
    model_epochs = _by_tag(epochs, _MODEL_PREFIX)

    def is_cleared(chunk: Chunk) -> bool:
        return chunk.epoch < max(tier_epoch, tenant_epochs.get(chunk.tenant, 0), model_epochs.get(chunk.model, 0))

    return is_cleared


def sum_of_tenant_epochs(epochs: Epochs) -> int:
    """Grows with every clear of a tenant, whose bytes must then be erased from the drives and not just forgotten."""
    return sum(_by_tag(epochs, _TENANT_PREFIX).values())


def _by_tag(epochs: Epochs, prefix: str) -> dict[bytes, int]:
    return {
        bytes.fromhex(scope.removeprefix(prefix)): epoch
        for scope, epoch in epochs.items()
        if re.fullmatch(prefix + _TAG_PATTERN, scope)
    }
