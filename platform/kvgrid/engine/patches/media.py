"""Names each image by its tenant and its content, for vLLM's own caches as well as for the block hashes."""

from collections.abc import Callable, Mapping

from vllm.lora.request import LoRARequest
from vllm.multimodal.hasher import MultiModalHasher
from vllm.multimodal.parse import MultiModalDataItems
from vllm.renderers.base import BaseRenderer
from vllm.v1.engine.input_processor import InputProcessor

_TENANT_KEY = "kvgrid_tenant"


def name_media_by_content(renderer: BaseRenderer, current_tenant: Callable[[], str]) -> None:
    """vLLM would take a client's `uuid` on trust, so one client could pass its image off as another's.

    `current_tenant` is called on the event loop, in the request's context.
    """
    process = renderer._process_multimodal_async

    async def process_for_tenant(*args: object, mm_uuids: object, **kwargs: object) -> object:
        # vLLM makes the names on another thread. The tenant travels there in place of the client's uuids.
        return await process(*args, mm_uuids={_TENANT_KEY: [current_tenant()]}, **kwargs)

    renderer._process_multimodal_async = process_for_tenant
    renderer._process_mm_uuids = _names_by_content


def name_in_block_hashes(processor: InputProcessor, name: str, lora: LoRARequest | None) -> str:
    """What the engine will hash for the image of this name. vLLM adds an adapter that may change images."""
    identifier: str = processor._get_mm_identifier(name, lora)
    return identifier


def _names_by_content(
    data: Mapping[str, object], items: MultiModalDataItems, uuids: Mapping[str, object], request_id: str
) -> dict[str, list[str]]:
    for given in data.values():
        given_items = given if isinstance(given, list) else [given]
        if any(item is None for item in given_items):
            raise ValueError("Media must be sent in full with every request: a `uuid` alone is not accepted.")
    tenant = uuids.get(_TENANT_KEY)
    names = {}
    for kind, items_of_kind in items.items():
        names[kind] = [
            MultiModalHasher.hash_kwargs("sha256", tenant=tenant, **{kind: item})
            for item in items_of_kind.get_all_items_for_hash()
        ]
    return names
