import secrets

import pytest


@pytest.fixture
async def start_engine(undo_connector_patches, tiny_llama, monkeypatch):
    """Starts a `ByteRig`. Its workers have no model runner and no attention backend."""
    from kvgrid.engine.connector import spec
    from tests.platform.engine.byte_rig import ByteRig, LateCopier

    monkeypatch.setattr(spec, "fence_block_reuse", lambda _: True)
    monkeypatch.setattr(spec, "get_current_attn_backends", lambda _: [])
    monkeypatch.setattr(spec, "paced_copier", LateCopier)
    rig = ByteRig(secrets.token_hex())

    async def start(groups, **options):
        await rig.start(tiny_llama, groups, **options)
        return rig

    yield start
    await rig.stop()
