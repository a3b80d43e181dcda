"""One gateway's routers, one per model, and what they tell and learn from other gateways through the index."""

from kvgrid_cache.index.feed import Feed, GatewayInfo
from kvgrid_cache.index.mirror import Mirror, Owner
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
        self._loads = LoadBook(self.publisher.nudge)

    def add(self, model: str) -> Router:
        router = self._routers[model] = Router(self._policy, self.mirror, self._loads, self._always_restore)
        return router

    def _info(self) -> GatewayInfo:
        homes = {model: news for model, router in self._routers.items() if (news := router.history.take_news())}
        return GatewayInfo(self._loads.own(), homes)

    def _learn(self, owner: Owner) -> None:
        for model, news in owner.info.homes.items() if isinstance(owner.info, GatewayInfo) else ():
            if model in self._routers:
                self._routers[model].history.learn(news)
