import pytest

from kvgrid_cache.index.redis_feed import RedisFeed
from kvgrid_cache.tasks import Background


@pytest.fixture
async def background():
    tasks = Background()
    yield tasks
    await tasks.close()


@pytest.fixture
async def open_feed(background):
    feeds = []

    def open_feed(url):
        feeds.append(RedisFeed(url, "app", "cluster"))
        return feeds[-1]

    yield open_feed
    await background.close()
    for feed in feeds:
        await feed.close()


@pytest.fixture
def redis_feed(redis_server, open_feed):
    return open_feed(redis_server.url)


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr("kvgrid_cache.index.publisher._RETRY_S", 0)
    monkeypatch.setattr("kvgrid_cache.index.publisher._BATCH_GAP_S", 0)
