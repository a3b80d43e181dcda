"""Replaces the servers behind Serve's own HAProxy, and prints who answers a connection that was open before.

It is a program because Serve reads its settings from the environment as it is imported.
"""

import asyncio
import sys

import httpx
from aiohttp import web
from ray.serve._private.haproxy import BackendConfig, HAProxyApi, HAProxyConfig, ServerConfig
from ray.serve.config import HTTPOptions

from kvgrid.tools.up.processes import free_port


async def start_server(name):
    async def answer(request):
        return web.Response(text=name)

    runner = web.ServerRunner(web.Server(answer))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    return runner, ServerConfig(name, *runner.addresses[0])


def backends(servers, fallback):
    return {"app": BackendConfig(name="app", path_prefix="/", servers=servers, fallback_server=fallback)}


async def main(gateways):
    old = dict([await start_server(f"old{number}") for number in range(gateways)])
    _, new = await start_server("new")
    _, fallback = await start_server("fallback")
    port = free_port()
    options = HTTPOptions(host="127.0.0.1", port=port)
    config = HAProxyConfig(http_options=options, metrics_auth_required=True)  # or its metrics would leave loopback
    haproxy = HAProxyApi(config, backends(list(old.values()), fallback))
    await haproxy.start()
    try:
        limits = httpx.Limits(keepalive_expiry=None)
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", limits=limits, timeout=60) as client:
            assert (await client.get("/")).text.startswith("old")
            haproxy.set_backend_configs(backends([new], fallback))
            await haproxy.reload()
            for runner in old:
                await runner.cleanup()
            for _ in range(2):
                print((await client.post("/", content=b"x" * 1_000_000)).text)
    finally:
        await haproxy.stop()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
