"""Serve's Python proxy is uvicorn with its default parser, which drops the body of an h2c upgrade."""

import asyncio
import socket

import uvicorn

from tests.platform.gateway.test_routes import Gateway

BODY = b'{"input": "Hello"}'


async def post(port, more_headers):
    """Sends head and body in one write, as curl does with a short body."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = b"POST /v1/responses HTTP/1.1\r\nhost: a\r\nx-api-key: acme\r\ncontent-length: %d\r\n" % len(BODY)
    writer.write(head + more_headers + b"\r\n" + BODY)
    answer = await reader.readuntil(b"}")
    writer.close()
    await writer.wait_closed()
    return answer


async def test_a_body_that_uvicorn_loses_is_refused_with_the_cause():
    """If the upgrade gets 200, uvicorn has been fixed. Remove `PYTHON_PROXY_LOSES_BODIES` then."""
    app = Gateway().http._transport.app
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None, access_log=False))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        serving = asyncio.create_task(server.serve([listener]))
        plain = await post(port, b"")
        upgrade = await post(
            port, b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AAMAAABk\r\n"
        )
        server.should_exit = True
        await serving
    assert plain.startswith(b"HTTP/1.1 200")
    assert upgrade.startswith(b"HTTP/1.1 400")
    assert b"must use HTTP/1.1" in upgrade
