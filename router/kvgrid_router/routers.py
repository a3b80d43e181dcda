"""One gateway's routers, one per model, and what they tell and learn from other gateways through the index."""

import time
from collections.abc import Callable
from math import inf

from kvgrid_cache.index.feed import Feed, GatewayInfo, SpendingByTenant
from kvgrid_cache.index.mirror import SILENCE_S, Mirror, Owner
from kvgrid_cache.index.publisher import Publisher
from kvgrid_router.loads import LoadBook
from kvgrid_router.router import Policy, Router


class Routers:
    """Holds a gateway's routers, which share one mirror and one count of loads.

    The gateway must run `mirror.run()` and `publisher.run()` on its event loop.
    """

    def __init__(
        self, name: str, feed: Feed, policy: Policy, always_restore: bool, clock: Callable[[], float] = time.monotonic
    ) -> None:
        """`name` is the gateway's name as an owner in the index."""
        self._policy = policy
        self._always_restore = always_restore
        self._routers: dict[str, Router] = {}
        self.mirror = Mirror(feed, lambda update: update.owner != name, clock)
        self.mirror.on_info = self._learn
        self.publisher = Publisher(feed, name, self._info, dict)  # a gateway holds no keys
        self._loads = LoadBook(self.tell_others, clock)
        self._clock = clock
        self._others_heard_at = -inf
        self.node: str | None = None
        """The gateway's Ray node, which the other gateways are told."""
        self.take_spending: Callable[[], SpendingByTenant] = dict
        """Called for each of this gateway's updates."""
        self.on_spending: Callable[[SpendingByTenant], None] = lambda _: None
        """Called for each update of another gateway."""

    def add(self, deployment: str) -> Router:
        router = Router(self._policy, self.mirror, self._loads, self._always_restore)
        self._routers[deployment] = router
        return router

    def tell_others(self) -> None:
        """Publishes a change at once. A lone gateway does not, since each update wakes every mirror."""
        if self._clock() - self._others_heard_at < SILENCE_S:
            self.publisher.nudge()

    def _info(self) -> GatewayInfo:
        placements_by_deployment = {}
        for deployment, router in self._routers.items():
            placements = router.history.take_unpublished()
            if placements:
                placements_by_deployment[deployment] = placements
        return GatewayInfo(
            self._loads.own(), placements_by_deployment, self._loads.own_reads(), self.take_spending(), self.node
        )

    def _learn(self, owner: Owner) -> None:
        if not isinstance(owner.info, GatewayInfo):
            return
        self._others_heard_at = self._clock()
        self._loads.take_reports(self.mirror.gateways)  # now, or the next request would wait for it
        self.on_spending(owner.info.spent)
        for deployment, placements in owner.info.homes.items():
            if deployment in self._routers:
                self._routers[deployment].history.learn(placements)
