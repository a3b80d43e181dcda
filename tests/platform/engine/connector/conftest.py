import secrets

import pytest


@pytest.fixture
async def start_engine(undo_connector_patches, tiny_llama, monkeypatch, tmp_path):
    """Starts a `ByteRig`, and stops the one before. Its workers have no model runner and no attention backend."""
    from kvgrid.engine.connector import spec
    from tests.platform.engine.byte_rig import ByteRig, LateCopier
    from tests.platform.engine.spanned_rig import SpannedRig

    monkeypatch.setattr(spec, "fence_block_reuse", lambda _: True)
    monkeypatch.setattr(spec, "get_current_attn_backends", lambda _: [])
    monkeypatch.setattr(spec, "paced_copier", LateCopier)
    running = []

    async def start(groups, has_disk=False, nodes=1, dram_slots=None, **options):
        while running:
            await running.pop().stop()
        app = secrets.token_hex()
        directory = tmp_path if has_disk else None
        rig = SpannedRig(app, nodes, directory, dram_slots) if nodes > 1 else ByteRig(app, directory, dram_slots)
        await rig.start(tiny_llama, groups, **options)
        running.append(rig)
        return rig

    yield start
    while running:
        await running.pop().stop()
