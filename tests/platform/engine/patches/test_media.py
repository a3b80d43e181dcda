import inspect
from types import SimpleNamespace

import pytest

from tests.platform.engine.patches.source import calls_in


@pytest.fixture
def name_image(portable_cpu):
    """Names one image as vLLM's `_process_multimodal` would, with the hooks in place."""
    from PIL import Image
    from vllm.multimodal.parse import MultiModalDataParser, parse_mm_uuids

    from kvgrid.engine.patches.media import name_media_by_content

    async def name_image(tenant, colour, uuid):
        async def process(data, *, mm_uuids):
            items = MultiModalDataParser().parse_mm_data(data)
            return renderer._process_mm_uuids(data, items, parse_mm_uuids(mm_uuids), "request")

        renderer = SimpleNamespace(_process_multimodal_async=process)
        name_media_by_content(renderer, lambda: tenant)
        image = Image.new("RGB", (2, 2), colour) if colour else None
        return await renderer._process_multimodal_async({"image": [image]}, mm_uuids={"image": [uuid]})

    return name_image


async def test_an_image_is_named_by_its_tenant_and_content_and_never_by_its_uuid(name_image):
    name = await name_image("acme", "red", "a")
    assert name == await name_image("acme", "red", "b")
    assert name != await name_image("acme", "blue", "a")
    assert name != await name_image("other", "red", "a")
    with pytest.raises(ValueError, match="a `uuid` alone"):
        await name_image("acme", None, "a")


def test_vllms_renderer_names_images_in_the_steps_that_are_hooked(portable_cpu):
    from vllm.renderers.base import BaseRenderer

    source = inspect.getsource(BaseRenderer)
    after_call = source.partition("await self._process_multimodal_async(")[2]
    assert "mm_uuids=" in after_call.partition("\n            )")[0]
    assert {"parse_mm_uuids", "self._process_mm_uuids"} <= set(calls_in(BaseRenderer._process_multimodal))
    assert len(inspect.signature(BaseRenderer._process_mm_uuids).parameters) == 5


def test_an_images_name_in_the_hashes_covers_an_adapter_that_may_change_it(portable_cpu):
    from vllm.lora.request import LoRARequest
    from vllm.v1.engine.input_processor import InputProcessor

    from kvgrid.engine.patches.media import name_in_block_hashes

    processor = object.__new__(InputProcessor)
    processor.lora_config = SimpleNamespace(enable_tower_connector_lora=True)
    assert name_in_block_hashes(processor, "image", None) == "image"
    assert name_in_block_hashes(processor, "image", LoRARequest("adapter", 1, "/adapter")) != "image"
    assert "identifier=self._get_mm_identifier(" in inspect.getsource(InputProcessor)
