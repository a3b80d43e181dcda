"""The paced engine's config and answers, with vLLM's own types. No engine starts."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from kvgrid.config.settings import ModelSettings
from kvgrid.engine.environment import prepare_process
from kvgrid.paced.catalogue import named_pace
from kvgrid.paced.folder import write_model
from kvgrid.paced.tokenizer import ANSWER_TOKEN_ID

pytestmark = pytest.mark.e2e


@pytest.fixture(scope="module", autouse=True)
def portable_platform():
    """vLLM picks its platform once, so nothing here imports it earlier."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVGRID_PORTABLE_CPU", "1")
        prepare_process(on_gpu=False)
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("paced")
    write_model(named_pace("h200:llama-8b"), path)
    return path


def resolve(folder, *flags):
    from vllm import AsyncEngineArgs

    from kvgrid.engine.arguments import parse_arguments

    arguments = parse_arguments(ModelSettings(model=str(folder), engine_args=list(flags)))
    return AsyncEngineArgs.from_cli_args(arguments).create_engine_config()


def test_a_paced_model_gets_the_gpus_defaults_unless_flags_say_otherwise(folder):
    def chosen(*flags):
        config = resolve(folder, *flags)
        scheduler = config.scheduler_config
        assert config.parallel_config.worker_cls.endswith("PacedWorker")
        limits = (scheduler.max_num_batched_tokens, scheduler.max_num_seqs, config.model_config.max_model_len)
        return scheduler.async_scheduling, *limits

    assert chosen() == (True, 8192, 1024, 131_072)
    flags = ("--no-async-scheduling", "--max-num-batched-tokens=256", "--max-model-len=500000")
    assert chosen(*flags) == (False, 256, 256, 500_000)


def test_a_real_model_is_scheduled_asynchronously_only_on_request(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    del config["kvgrid_pace"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert resolve(tmp_path).scheduler_config.async_scheduling is False
    assert resolve(tmp_path, "--async-scheduling").scheduler_config.async_scheduling is True


@pytest.mark.parametrize(("flag", "named"), [("--dtype=bfloat16", "--dtype"), ("--enable-lora", "LoRA")])
def test_what_the_pace_cannot_charge_for_is_refused(folder, flag, named):
    with pytest.raises(ValueError, match=f"does not simulate.*{named}"):
        resolve(folder, flag)


def arrival(name, prompt, generated=0, **params):
    from vllm import SamplingParams

    tokens = [*prompt, *[ANSWER_TOKEN_ID] * generated]
    params = SamplingParams(**params)
    return SimpleNamespace(req_id=name, prefill_token_ids=tokens, prompt_len=len(prompt), sampling_params=params)


@pytest.fixture
def run_step():
    from kvgrid.engine.paced.answers import Answers

    answers = Answers()

    def run(work, arrivals=(), preempted=None, grammars=None):
        """`work` has each request's context and new tokens."""
        step = SimpleNamespace(finished_req_ids=(), preempted_req_ids=preempted, scheduled_new_reqs=arrivals)
        step.num_scheduled_tokens = {name: new for name, (_, new) in work.items()}
        answers.update(step)
        return answers.output(step, {name: context for name, (context, _) in work.items()}, grammars)

    return run


def test_a_request_gets_tokens_only_once_it_is_prefilled_and_so_again_after_preemption(run_step):
    assert run_step({"a": (0, 2)}, [arrival("a", [5, 6, 7])]).sampled_token_ids == [[]]
    assert run_step({"a": (2, 1)}).sampled_token_ids == [[ANSWER_TOKEN_ID]]
    resumed = arrival("a", [5, 6, 7], generated=1)
    assert run_step({"a": (0, 3)}, [resumed], preempted={"a"}).sampled_token_ids == [[]]
    assert run_step({"a": (3, 1)}).sampled_token_ids == [[ANSWER_TOKEN_ID]]


def test_logprobs_have_a_row_for_every_request_and_the_prompt_is_scored_once(run_step):
    arrivals = [arrival("a", [5]), arrival("b", [5, 6, 7], logprobs=2, prompt_logprobs=1)]
    output = run_step({"a": (0, 1), "b": (0, 3)}, arrivals)
    assert output.logprobs.logprobs.tolist() == [[0, 0, -20]] * 2
    assert output.prompt_logprobs_dict["b"].logprob_token_ids.tolist() == [[6, 6], [7, 7]]
    assert run_step({"b": (3, 1)}).prompt_logprobs_dict == {}
    assert run_step({"a": (1, 1)}).logprobs is None


def test_a_grammar_gets_the_lowest_token_that_it_allows(run_step):
    mask = np.array([[0, -(1 << 31), 1]], np.int32)
    grammars = SimpleNamespace(structured_output_request_ids=["b"], grammar_bitmask=mask)
    output = run_step({"a": (0, 1), "b": (0, 1)}, [arrival("a", [5]), arrival("b", [5])], grammars=grammars)
    assert output.sampled_token_ids == [[ANSWER_TOKEN_ID], [63]]
