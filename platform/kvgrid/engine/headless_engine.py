"""What the child of a `HeadlessProcess` runs."""

import copy
import os
import signal
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from vllm import AsyncEngineArgs
from vllm.entrypoints.cli.serve import run_headless
from vllm.usage.usage_lib import UsageContext

from kvgrid.config.settings import ModelSettings
from kvgrid.engine.arguments import parse_arguments, use_own_workers
from kvgrid.engine.checkpoints import EngineWeights
from kvgrid.engine.connector.transfer_config import set_connector
from kvgrid.engine.follower import NodeOrder
from kvgrid.engine.own_connector import adopt_own_connector
from kvgrid.engine.patches.fair_scheduler import scheduler_class
from kvgrid.weights import UnknownWeights, hub_token


def serve(model: ModelSettings, calls: Connection) -> None:
    """Returns when this node's part of the engine has ended."""
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # as under `vllm serve`
    with hub_token(model):
        arguments = parse_arguments(model)
        order: NodeOrder = calls.recv()
        vars(arguments).update(order.arguments, headless=True, api_server_count=0)
        use_own_workers(arguments, model)
        adopt_own_connector(arguments)
        set_connector(arguments, order.options, model.engine_args)
        engine_arguments = AsyncEngineArgs.from_cli_args(copy.deepcopy(arguments))  # vLLM changes them
        config = engine_arguments.create_engine_config(UsageContext.OPENAI_API_SERVER, headless=True)
        arguments.scheduler_cls = scheduler_class(config, model)
        threading.Thread(target=_answer, args=(calls, EngineWeights(config)), daemon=True).start()
        run_headless(arguments)


def _answer(calls: Connection, weights: EngineWeights) -> None:
    """Stops the engine when the parent has gone."""
    try:
        with suppress(EOFError):
            while True:
                memo_directory = calls.recv()
                try:
                    calls.send(weights.model_digest(weights.digests(memo_directory)))
                except UnknownWeights as reason:
                    calls.send(reason)
    finally:
        os.kill(os.getpid(), signal.SIGTERM)
