"""The part of an engine on a node other than its replica's. Importing this module does not import vLLM."""

import asyncio
import multiprocessing
from multiprocessing.connection import Connection
from pathlib import Path

from kvgrid.config.settings import ModelSettings
from kvgrid.engine.follower import NodeOrder
from kvgrid.weights import UnknownWeights

_MAX_FAILURE_CHARACTERS = 2000
"""The text must fit the pipe, which is read only once the child has ended."""


class HeadlessProcess:
    """Runs `vllm serve --headless` in a child process, since vLLM needs a main thread for it.

    The child imports vLLM at once, and waits for its order. It stops when this process ends.
    """

    def __init__(self, model: ModelSettings) -> None:
        context = multiprocessing.get_context("spawn")
        self._calls, child_calls = context.Pipe()
        self._failure, child_failure = context.Pipe(duplex=False)
        self._process = context.Process(target=_main, args=(model, child_calls, child_failure), name="kvgrid-headless")
        self._process.start()
        child_calls.close()
        child_failure.close()

    async def start(self, order: NodeOrder) -> None:
        await asyncio.to_thread(self._calls.send, order)

    async def model_digest(self, memo_directory: Path | None) -> str | UnknownWeights:
        self._calls.send(memo_directory)
        digest: str | UnknownWeights = await asyncio.to_thread(self._calls.recv)
        return digest

    async def ended(self) -> str:
        """Waits until the child has ended, and says why it did."""
        await asyncio.to_thread(self._process.join)
        try:
            if self._failure.poll():
                return str(self._failure.recv())
        except EOFError:
            pass
        return f"vLLM ended with status {self._process.exitcode}"


def _main(model: ModelSettings, calls: Connection, failure: Connection) -> None:
    try:
        from kvgrid.engine.headless_engine import serve

        serve(model, calls)
    except Exception as error:
        failure.send(str(error)[:_MAX_FAILURE_CHARACTERS])
        raise
