"""One gateway's routers, one per model, and what they tell and learn from other gateways through the index."""

import time
from math import inf

from kvgrid_cache.index.feed import Feed, GatewayInfo
from kvgrid_cache.index.mirror import SILENCE_S, Mirror, Owner
from kvgrid_cache.index.publisher import Publisher
from kvgrid_router.loads import LoadBook
from kvgrid_router.router import Policy, Router


class Routers:
    """The caller runs `mirror` and `publisher`."""

    def __init__(self, name: str, feed: Feed, policy: Policy, always_restore: bool) -> None:
        self._policy, self._always_restore = policy, always_restore
        self._routers: dict[str, Router] = {}
        self.mirror = Mirror(feed, lambda update: update.owner != name)
        self.mirror.on_info = self._learn
        self.publisher = Publisher(feed, name, self._info, dict)
        self._loads = LoadBook(self._tell_others)
        self._others_heard_at = -inf

    def add(self, deployment: str) -> Router:
        router = self._routers[deployment] = Router(self._policy, self.mirror, self._loads, self._always_restore)
        return router

    def _info(self) -> GatewayInfo:
        homes = {
            deployment: news for deployment, router in self._routers.items() if (news := router.history.take_news())
        }
        return GatewayInfo(self._loads.own(), homes)

    def _tell_others(self) -> None:
        """A gateway that is alone leaves it to the heartbeat, since every update wakes every mirror."""
        if time.monotonic() - self._others_heard_at < SILENCE_S:
            self.publisher.nudge()

    def _learn(self, owner: Owner) -> None:
        if not isinstance(owner.info, GatewayInfo):
            return
        self._others_heard_at = time.monotonic()
        for deployment, news in owner.info.homes.items():
            if deployment in self._routers:
                self._routers[deployment].history.learn(news)
