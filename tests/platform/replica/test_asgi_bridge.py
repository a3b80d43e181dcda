"""The bridge between an ASGI application and the relay, with a stand-in for the gateway's connection."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from kvgrid.messages import TOKEN_IDS_KEY, Call, Head, TokenisedPrompt
from kvgrid.relay.channel import WINDOW_BYTES, Data, End, Start
from kvgrid.relay.server import Answer
from kvgrid.replica.asgi_bridge import AsgiBridge

CALL = Call("POST", "/v1/completions", [(b"accept", b"*/*")], b"{}", "acme")
JSON = (b"content-type", b"application/json")
STREAM = (b"content-type", b"text/event-stream; charset=utf-8")


class Gateway:
    """Runs one call through a bridge, and collects in `received` what a gateway would get."""

    def __init__(self):
        self.received = []
        self.engine_failed = False
        self.answer = Answer(SimpleNamespace(send=self.received.append), stream=0)

    async def run(self, app, call=CALL):
        await AsgiBridge(call, self.answer, lambda: {"replica": "a"}, lambda: self.engine_failed).run(app)
        return self.received


@pytest.fixture
async def gateway():
    return Gateway()


def start(*headers, status=200):
    return {"type": "http.response.start", "status": status, "headers": list(headers)}


def piece(body):
    return {"type": "http.response.body", "body": body, "more_body": True}


def answering(head, *pieces):
    async def app(scope, receive, send):
        assert (await receive())["body"] == CALL.body
        await send(head)
        for body in pieces:
            await send(piece(body))
        await send({"type": "http.response.body"})
        assert (await receive())["type"] == "http.disconnect"

    return app


@pytest.mark.parametrize("token_ids", [None, [b"ids"]])
async def test_the_application_sees_the_call_and_its_token_ids(gateway, token_ids):
    seen = {}

    async def app(scope, receive, send):
        seen.update(scope)

    tokenised = token_ids and TokenisedPrompt(token_ids, None, b"namespace", 1, 1, [], None)
    await gateway.run(app, CALL._replace(tokenised=tokenised))
    assert (seen["method"], seen["path"], seen["headers"]) == (CALL.method, CALL.path, CALL.headers)
    assert seen[TOKEN_IDS_KEY] == (token_ids or [])


async def test_a_whole_answer_gets_its_report_and_its_new_length(gateway):
    received = await gateway.run(answering(start(JSON, (b"content-length", b"12")), b'{"usage"', b":{}}"))
    body = b'{"usage":{},"kvgrid":{"replica":"a"}}'
    head = Head(200, [JSON, (b"content-length", b"%d" % len(body))])
    assert received == [Start(0, head), Data(0, body), End(0, complete=True)]


async def test_the_vectors_of_embeddings_are_passed_on_unparsed(gateway):
    vectors = b'{"data":[{"embedding":[0.10, 1E-3]}],'
    call = CALL._replace(path="/v1/embeddings")
    _, data, _ = await gateway.run(answering(start(JSON), vectors, b'"usage":{"total_tokens":2},"z":1}'), call)
    assert data.body == vectors + b'"usage":{"total_tokens":2},"z":1,"kvgrid":{"replica":"a"}}'


@pytest.mark.parametrize(("path", "status"), [("/v1/completions", 400), ("/tokenize", 200)])
async def test_errors_and_other_routes_get_no_report(gateway, path, status):
    head, data, _ = await gateway.run(answering(start(JSON, status=status), b'{"usage":{}}'), CALL._replace(path=path))
    assert (head.head.status, data.body) == (status, b'{"usage":{}}')


async def test_an_empty_answer_has_a_head_and_no_data(gateway):
    received = await gateway.run(answering(start(status=204)))
    assert received == [Start(0, Head(204, [(b"content-length", b"0")])), End(0, complete=True)]


async def test_a_streams_head_waits_for_its_first_bytes_and_each_event_is_passed_on_at_once(gateway):
    async def app(scope, receive, send):
        await send(start(STREAM))
        await send(piece(b""))
        assert not gateway.received
        await send(piece(b"data: {}\n\n"))
        assert gateway.received == [Start(0, Head(200, [STREAM])), Data(0, b"data: {}\n\n")]
        await send({"type": "http.response.body", "body": b'data: {"usage":{}}\n\n'})

    *_, usage, end = await gateway.run(app)
    assert json.loads(usage.body.removeprefix(b"data: "))["kvgrid"] == {"replica": "a"}
    assert end == End(0, complete=True)


async def test_a_stream_with_no_bytes_has_failed(gateway):
    assert await gateway.run(answering(start(STREAM))) == [End(0, complete=False)]


@pytest.mark.parametrize("content_type", [JSON, STREAM])
async def test_a_dead_engines_error_is_held_back_so_that_another_replica_can_answer(gateway, content_type):
    gateway.engine_failed = True
    assert await gateway.run(answering(start(content_type), b"the engine is dead")) == [End(0, complete=False)]


async def test_an_engine_that_dies_after_the_first_byte_tells_the_client(gateway):
    async def app(scope, receive, send):
        await send(start(STREAM))
        await send(piece(b"first"))
        gateway.engine_failed = True
        await send({"type": "http.response.body", "body": b"the engine is dead"})

    assert (await gateway.run(app))[-2:] == [Data(0, b"the engine is dead"), End(0, complete=True)]


async def test_every_listener_hears_of_a_disconnect_and_none_before_the_client_goes(gateway):
    async def app(scope, receive, send):
        await receive()
        listening = asyncio.create_task(receive())
        await asyncio.sleep(0)
        assert not listening.done()
        gateway.answer.cancel()
        assert [await listening, await receive()] == [{"type": "http.disconnect"}] * 2

    assert await gateway.run(app) == []


async def test_a_client_that_is_a_window_behind_holds_the_application_back(gateway):
    running = asyncio.create_task(gateway.run(answering(start(STREAM), bytes(WINDOW_BYTES), b"more")))
    await asyncio.sleep(0)
    assert [type(message) for message in gateway.received] == [Start, Data]
    gateway.answer.credit(WINDOW_BYTES)
    assert (await running)[2:] == [Data(0, b"more"), End(0, complete=True)]
