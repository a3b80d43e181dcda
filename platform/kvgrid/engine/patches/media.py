"""Names each image by its tenant and its content, for vLLM's own caches as well as for the block hashes."""

from collections.abc import Callable
from typing import Any

from vllm.multimodal.hasher import MultiModalHasher

_TENANT = "kvgrid_tenant"


def name_media_by_content(renderer: Any, current_tenant: Callable[[], str]) -> None:
    """vLLM would take a client's `uuid` on trust, so one client could pass its image off as another's."""
    process = renderer._process_multimodal_async

    async def process_for_tenant(*args: Any, mm_uuids: object, **kwargs: Any) -> Any:
        # The names are made on another thread, and this argument is the one that gets there.
        return await process(*args, mm_uuids={_TENANT: [current_tenant()]}, **kwargs)

    def names(data: Any, items: Any, tenant: Any, request_id: str) -> dict[str, list[str]]:
        if any(item is None for given in data.values() for item in (given if isinstance(given, list) else [given])):
            raise ValueError("Media must be sent in full with every request: a `uuid` alone is not accepted.")
        return {
            kind: [
                MultiModalHasher.hash_kwargs("sha256", tenant=tenant.get(_TENANT), **{kind: item})
                for item in of_kind.get_all_items_for_hash()
            ]
            for kind, of_kind in items.items()
        }

    renderer._process_multimodal_async, renderer._process_mm_uuids = process_for_tenant, names
