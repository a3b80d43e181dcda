"""The socket between gateway and replica, with both real ends on loopback."""

import asyncio
import datetime
import ipaddress

import msgspec
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from kvgrid.messages import Call, Head, TokenisedPrompt
from kvgrid.relay import channel
from kvgrid.relay.client import RelayClient
from kvgrid.relay.server import RelayServer

CALL = Call("POST", "/v1/completions", [(b"accept", b"*/*")], b"{}", "acme")
OK = Head(200, [(b"content-type", b"text/event-stream")])


@pytest.fixture
async def client():
    client = RelayClient()
    yield client
    await client.close()


@pytest.fixture
async def serve():
    servers = []

    async def start(handler):
        servers.append(RelayServer(handler))
        return servers[-1], await servers[-1].start("127.0.0.1")

    yield start
    for server in servers:
        server._server.close()
        await server._background.close()


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.005)


async def whole(client, endpoint, call=CALL, on_first_token=lambda: None):
    reply = await client.open(endpoint, call, on_first_token)
    head = await reply.head()
    body = b""
    while piece := await reply.read():
        body += piece
    reply.close()
    return head, body


async def echo(call, answer):
    answer.first_token()
    answer.start(OK)
    for start in range(0, len(call.body), 50_000):
        await answer.write(call.body[start : start + 50_000])
        await asyncio.sleep(0)
    answer.end(complete=True)


async def until_cancelled(call, answer):
    answer.start(OK)
    await answer.write(b"first")
    await answer.ended.wait()


async def test_concurrent_requests_share_a_connection_and_each_gets_its_own_answer(serve, client):
    server, endpoint = await serve(echo)
    bodies = [b"%d," % number * 10**power for number in range(10) for power in (0, 3, 6)]
    first_tokens = []
    answers = await asyncio.gather(
        *(whole(client, endpoint, CALL._replace(body=body), lambda: first_tokens.append(1)) for body in bodies)
    )
    assert answers == [(OK, body) for body in bodies]
    assert (len(first_tokens), len(server._channels), server.running) == (len(bodies), 1, 0)


async def test_a_call_arrives_as_it_was_sent(serve, client):
    seen = []

    async def handler(call, answer):
        seen.append(call)
        await echo(call, answer)

    _, endpoint = await serve(handler)
    call = CALL._replace(
        tokenised=TokenisedPrompt([b"\x01\x00\x00\x00"], None, b"n", 1, 1, [b"k"], "a"), restore="always"
    )
    await whole(client, endpoint, call)
    assert seen == [call]


async def test_a_prompt_crosses_as_the_seven_fields_that_every_release_reads(serve, client, monkeypatch):
    frames = []
    flush = channel.Channel.flush

    def record(self):
        frames.append(msgspec.msgpack.encode(self._outbox))
        flush(self)

    monkeypatch.setattr(channel.Channel, "flush", record)
    _, endpoint = await serve(echo)
    prompt = TokenisedPrompt([b"ids"], None, b"n", 1, 1, [b"k"], "a", block_hashes=[b"hash"])
    await whole(client, endpoint, CALL._replace(tokenised=prompt))
    ((_tag, _stream, call, _wants_progress),) = msgspec.msgpack.decode(frames[0])
    assert call[5] == [[b"ids"], None, b"n", 1, 1, [b"k"], "a"]


async def test_a_client_that_stops_reading_holds_back_its_own_stream_alone(serve, client):
    written = []

    async def handler(call, answer):
        if call.body != b"endless":
            return await echo(call, answer)
        answer.start(OK)
        while not answer.ended.is_set():
            await answer.write(bytes(1024))
            written.append(1024)
        return None

    server, endpoint = await serve(handler)
    stalled = await client.open(endpoint, CALL._replace(body=b"endless"), lambda: None)
    assert await whole(client, endpoint) == (OK, b"{}")
    assert sum(written) == channel.WINDOW_BYTES
    received = 0
    while received < 4 * channel.WINDOW_BYTES:
        received += len(await stalled.read())
    stalled.close()
    await until(lambda: not server.running)


@pytest.mark.parametrize("who", ["the client", "the gateway"])
async def test_a_request_stops_when_its_caller_goes(serve, client, who):
    server, endpoint = await serve(until_cancelled)
    reply = await client.open(endpoint, CALL, lambda: None)
    assert (await reply.read(), server.running) == (b"first", 1)
    if who == "the client":
        reply.close()
    else:
        await client.close()
    await until(lambda: not server.running)


async def test_a_request_cancelled_before_it_is_read_never_runs(serve, client):
    seen = []

    async def handler(call, answer):
        seen.append(call.body)
        await echo(call, answer)

    _, endpoint = await serve(handler)
    reply = await client.open(endpoint, CALL._replace(body=b"cancelled"), lambda: None)
    reply.close()
    reply._link.channel.flush()
    await whole(client, endpoint)
    assert seen == [b"{}"]


@pytest.mark.parametrize("started", [False, True])
async def test_a_handler_that_fails_is_an_error_and_not_a_short_answer(serve, client, started):
    async def handler(call, answer):
        if started:
            answer.start(OK)
            await answer.write(b"half")
        raise ValueError

    _, endpoint = await serve(handler)
    with pytest.raises(ConnectionError, match="could not finish"):
        await whole(client, endpoint)


async def test_a_lost_connection_fails_its_requests_and_the_next_request_reconnects(serve, client):
    server, endpoint = await serve(until_cancelled)
    for _ in range(2):
        reply = await client.open(endpoint, CALL, lambda: None)
        assert await reply.read() == b"first"
        next(iter(server._channels)).abort()
        with pytest.raises(ConnectionError, match="connection to the replica ended"):
            await reply.read()
        await until(lambda: not server.running and not client._links)


async def test_a_silent_replica_is_given_up_and_a_slow_one_is_not(serve, client, monkeypatch):
    monkeypatch.setattr(channel, "HEARTBEAT_S", 0.01)
    monkeypatch.setattr(channel, "SILENCE_S", 0.1)
    server, endpoint = await serve(until_cancelled)
    reply = await client.open(endpoint, CALL, lambda: None)
    await reply.read()
    reading = asyncio.create_task(reply.read())
    await asyncio.sleep(0.3)
    assert not reading.done()
    server._channels.clear()  # which stops its heartbeats
    with pytest.raises(ConnectionError, match="silent"):
        await reading


async def test_neither_end_talks_to_one_without_the_secret(serve, client):
    seen = []

    async def handler(call, answer):
        seen.append(call)

    _, endpoint = await serve(handler)
    with pytest.raises(ConnectionError, match="secret"):
        await whole(client, endpoint._replace(secret=b"a guess"))
    reader, writer = await asyncio.open_connection(endpoint.host, endpoint.port)
    writer.write(b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: 2\r\n\r\n{}")
    assert len(await reader.read()) <= 64
    writer.close()
    assert not seen
    assert str(endpoint) == f"127.0.0.1:{endpoint.port}"


async def test_a_draining_replica_finishes_its_requests_and_then_refuses_more(serve, client):
    finish = asyncio.Event()

    async def handler(call, answer):
        await finish.wait()
        await echo(call, answer)

    server, endpoint = await serve(handler)
    running = asyncio.create_task(whole(client, endpoint))
    await until(lambda: server.running)
    draining = asyncio.create_task(server.drain())
    await asyncio.sleep(0.02)
    assert not draining.done()
    finish.set()
    await draining
    assert await running == (OK, b"{}")
    with pytest.raises(ConnectionError):
        await whole(client, endpoint)


async def test_a_cluster_with_rays_tls_gets_tls_here_too(serve, client, monkeypatch, tmp_path):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=ray")
    now = datetime.datetime.now(datetime.UTC)
    addresses = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + datetime.timedelta(days=1))
    certificate = builder.add_extension(addresses, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (tmp_path / "ray.pem").write_bytes(certificate.public_bytes(pem) + private)
    monkeypatch.setenv("RAY_USE_TLS", "1")
    for variable in ("RAY_TLS_CA_CERT", "RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY"):
        monkeypatch.setenv(variable, str(tmp_path / "ray.pem"))
    _, endpoint = await serve(echo)
    encrypted = RelayClient()
    assert await whole(encrypted, endpoint) == (OK, b"{}")
    await encrypted.close()
    with pytest.raises(ConnectionError):
        await whole(client, endpoint)
