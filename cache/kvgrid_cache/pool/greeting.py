"""Calls every shard once as soon as it appears, so that it can still be called while Ray's head is away.

A process needs the head for its first call to an actor: for the actor's id, its class and its address. Ray remembers
all three, and later calls go straight to the actor.
"""

import asyncio
from contextlib import suppress

from kvgrid_cache.index.feed import ShardInfo
from kvgrid_cache.index.mirror import Mirror
from kvgrid_cache.pool.peer_table import Connect

_INTERVAL_S = 1.0
_TIMEOUT_S = 5.0


async def greet_shards(mirror: Mirror, connect: Connect) -> None:
    """Runs until it is cancelled. A shard that has restarted is another actor, and is called again."""
    greeted: dict[str, int] = {}

    async def greet(node: str, boot: int) -> None:
        with suppress(ConnectionError):
            await connect(node).within(_TIMEOUT_S).touch({})
            greeted[node] = boot

    while True:
        boots = {owner.info.node: owner.boot for owner in mirror.owners.values() if isinstance(owner.info, ShardInfo)}
        for node in greeted.keys() - boots.keys():
            del greeted[node]
        await asyncio.gather(*(greet(node, boot) for node, boot in boots.items() - greeted.items()))
        await asyncio.sleep(_INTERVAL_S)
