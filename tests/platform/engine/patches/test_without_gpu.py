"""These hooks cannot be undone, so only tests/large_models/ applies them, in processes of their own."""

import inspect

from tests.platform.engine.patches.source import calls_in


def test_vllm_still_chooses_its_platform_once_from_a_table(portable_cpu):
    from vllm import platforms

    assert "cuda" in platforms.builtin_platform_plugins
    assert platforms.current_platform is platforms._current_platform


def test_vllm_still_inspects_a_model_through_one_function(portable_cpu):
    from vllm.model_executor.models import registry

    assert "_run_in_subprocess" in calls_in(registry._LazyRegisteredModel.inspect_model_cls)


def test_vllm_still_keeps_its_process_groups_in_these_names(portable_cpu):
    from vllm.distributed import parallel_state

    names = {"_WORLD", "_TP", "_ETP", "_EP", "_PP", "_PP_SINGLE_STAGE", "_DP", "_DCP", "_PCP"}
    assert names <= vars(parallel_state).keys()
    assert list(inspect.signature(parallel_state.in_the_same_node_as).parameters)[1:] == ["source_rank"]
