import secrets

import pytest

from kvgrid.config.settings import CacheSettings, ModelSettings
from kvgrid.engine.environment import prepare_process
from tests.models import make_tiny_llama


@pytest.fixture(scope="module")
def portable_cpu():
    """vLLM picks its platform once. So a test imports vLLM only after this fixture, and never at its file's top."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVGRID_PORTABLE_CPU", "1")
        prepare_process(on_gpu=False)
        yield


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return make_tiny_llama(tmp_path_factory.mktemp("model"))


@pytest.fixture
def engine_config(portable_cpu, tiny_llama):
    """The config that `launch` would start an engine with."""
    from kvgrid.engine import launcher

    class Started(Exception):
        pass

    def start(config, **_):
        raise Started(config)

    async def run(**flags):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Started) as started:
            patch.setattr(launcher.CachedLLM, "from_vllm_config", start)
            await launcher.launch(ModelSettings(model=str(tiny_llama), engine_args=flags), CacheSettings(), "\0none", 1)
        return started.value.args[0]

    return run


@pytest.fixture
def undo_connector_patches(portable_cpu, monkeypatch):
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.engine import core

    from kvgrid.engine.connector.options import CONTROL_METHOD

    monkeypatch.setattr(core.EngineCore, CONTROL_METHOD, None, raising=False)
    monkeypatch.setattr(core, "get_request_block_hasher", core.get_request_block_hasher)
    monkeypatch.setattr(kv_cache_utils, "_gen_lora_extra_hash_keys", kv_cache_utils._gen_lora_extra_hash_keys)


@pytest.fixture
async def start_scheduler(undo_connector_patches, tiny_llama):
    """Starts a `SchedulerRig`."""
    from tests.platform.engine.scheduler_rig import SchedulerRig

    rig = SchedulerRig(secrets.token_hex())

    async def start(**options):
        await rig.start(tiny_llama, **options)
        return rig

    yield start
    await rig.stop()


@pytest.fixture
async def start_paced(undo_connector_patches, tiny_llama, monkeypatch):
    """Starts a `PacedRig`, and stops the one before."""
    from kvgrid.engine.patches import fair_scheduler
    from tests.platform.engine.paced_rig import PACE, PacedRig

    monkeypatch.setattr(fair_scheduler, "read_pace", lambda _: PACE)
    running = []

    async def start(fair_scheduling=True, **options):
        while running:
            await running.pop().stop()
        rig = PacedRig(secrets.token_hex())
        rig.fair_scheduling = fair_scheduling
        monkeypatch.setattr(fair_scheduler.FairScheduler, "clock", staticmethod(lambda: rig.now))
        monkeypatch.setattr(fair_scheduler.FairScheduler, "sleep", staticmethod(rig.sleep))
        monkeypatch.setattr(fair_scheduler, "loop_thread_times", rig.loop_thread_times)
        await rig.start(tiny_llama, **options)
        running.append(rig)
        return rig

    yield start
    while running:
        await running.pop().stop()
