import asyncio
import inspect
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock


async def test_a_utility_call_is_sent_to_one_rank_alone(portable_cpu):
    from vllm.v1.engine.core_client import DPLBAsyncMPClient

    from kvgrid.engine.patches.ranks import utility_caller

    client = object.__new__(DPLBAsyncMPClient)
    client.core_engines = [b"first", b"second"]
    client.utility_results = {}
    client.client_index = 0
    client.encoder = SimpleNamespace(encode=lambda call: [call])
    client._send_input_message = AsyncMock()
    client._ensure_output_queue_task = Mock()

    call = asyncio.create_task(utility_caller(client, 1)("method", "argument"))
    await asyncio.sleep(0)
    (((_, sent), engine),) = (sending.args for sending in client._send_input_message.call_args_list)
    assert (sent[2:], engine) == (("method", ("argument",)), b"second")
    client.utility_results[sent[1]].set_result("answer")
    assert await call == "answer"


async def test_a_reset_has_the_arguments_that_the_engine_core_takes(portable_cpu):
    from vllm.v1.engine.core import EngineCore

    from kvgrid.engine.patches.ranks import cache_resetter

    client = Mock(core_engines=[b"first", b"second"], _call_utility_async=AsyncMock())
    await cache_resetter(client, 1)(False)
    method, *arguments = client._call_utility_async.call_args.args
    given = inspect.signature(getattr(EngineCore, method)).bind(None, *arguments).arguments
    assert (given["reset_running_requests"], given["reset_connector"]) == (True, False)
