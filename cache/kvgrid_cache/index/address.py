"""Which feed an application uses."""

import msgspec

from kvgrid_cache.index.embedded_feed import FeedHost, hosted_feed
from kvgrid_cache.index.feed import Feed
from kvgrid_cache.index.redis_feed import RedisFeed
from kvgrid_cache.named_actor import NamedActor, supervisor_name


class IndexAddress(msgspec.Struct, frozen=True):
    """What a process needs to open the application's feed."""

    app: str
    cluster: str
    """Keeps Ray clusters that share a Redis apart."""
    redis_url: str | None

    def __repr__(self) -> str:
        """It leaves the URL out, which may hold a password."""
        return f"IndexAddress(app={self.app!r}, cluster={self.cluster!r})"

    def open(self) -> Feed:
        if self.redis_url is None:
            return hosted_feed(NamedActor(supervisor_name(self.app), FeedHost))
        return RedisFeed(self.redis_url, self.app, self.cluster)
