"""Prints what Serve's own HAProxy does with a stalled upload, and with an answer that pauses.

It is a program because Serve reads its settings from the environment as it is imported.
"""

import asyncio

import httpx
from aiohttp import web
from ray.serve._private.haproxy import BackendConfig, HAProxyApi, HAProxyConfig, ServerConfig
from ray.serve.config import HTTPOptions

from kvgrid.tools.up.processes import free_port

PAUSE_S = 2


async def answer(request):
    if request.path == "/refused":
        return web.Response(status=408)
    response = web.StreamResponse()
    if request.path == "/slow":
        await asyncio.sleep(PAUSE_S)
        await response.prepare(request)
        await response.write(b"first ")
        await asyncio.sleep(PAUSE_S)
        await response.write(b"second")
    return response


async def main():
    runner = web.ServerRunner(web.Server(answer, lingering_time=3600))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    backend = BackendConfig(name="app", path_prefix="/", servers=[ServerConfig("gateway", *runner.addresses[0])])
    port = free_port()
    options = HTTPOptions(host="127.0.0.1", port=port)
    config = HAProxyConfig(http_options=options, metrics_auth_required=True)  # or its metrics would leave loopback
    haproxy = HAProxyApi(config, {"app": backend})
    await haproxy.start()
    try:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"POST /refused HTTP/1.1\r\nhost: localhost\r\ncontent-length: 2\r\n\r\n{")
        async with asyncio.timeout(30):
            received = await reader.read()
        print("closed after", int(received.split()[1]))
        async with httpx.AsyncClient(timeout=60) as client:
            print((await client.post(f"http://127.0.0.1:{port}/slow", json={})).text)
    finally:
        await haproxy.stop()


if __name__ == "__main__":
    asyncio.run(main())
