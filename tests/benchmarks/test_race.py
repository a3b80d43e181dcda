"""The rules of `benchmarks.peers`. Its tiny run needs a cluster, and is in tests/e2e/three_nodes."""

import itertools
from contextlib import asynccontextmanager

import pytest

from benchmarks.race.prefix import random_prefix
from benchmarks.race.rounds import Contestant, Fetched, Lap, Result, Target, judge, take_turns


def copier(name, prefix, turns, times=100):
    """It really copies the prefix only in its first `times` turns."""
    target = prefix.target()

    @asynccontextmanager
    async def fetch():
        turns.append(name)
        if turns.count(name) <= times:
            target.memory[:] = prefix.source().memory
        yield Fetched(1.0, target.chunks)

    return Contestant(name, "", fetch)


@pytest.fixture
def prefix():
    with random_prefix(2, 4096) as prefix:
        yield prefix


async def test_contestants_take_turns_and_each_starts_some_rounds(prefix):
    turns = []
    contestants = [copier(name, prefix, turns) for name in "ab"]
    results = await take_turns(contestants, prefix, 2, itertools.count(step=prefix.size).__next__)
    assert "".join(turns) == "abbaabba"
    assert [len(result.laps) for result in results] == [2, 2]


async def test_a_fetch_that_does_nothing_or_avoids_the_link_fails_the_race(prefix):
    with pytest.raises(RuntimeError, match="wrong bytes"):
        await take_turns([copier("a", prefix, [], times=1)], prefix, 1, itertools.count(step=prefix.size).__next__)
    with pytest.raises(RuntimeError, match="from the link"):
        await take_turns([copier("a", prefix, [])], prefix, 1, lambda: 0)


def test_a_verdict_is_against_the_fastest_rival_and_needs_all_of_them():
    rates = [("ours", 3), ("x", 1), ("x", 2), ("y", 1.5)]
    results = [Result(system, "", [Lap(rate, 0)]) for system, rate in rates]
    assert judge(Target("ours", 1.5, ("x", "y")), results).is_met
    assert not judge(Target("ours", 1.6, ("x", "y")), results).is_met
    assert judge(Target("ours", 1, ("x", "z")), results) is None
