import pytest

from kvgrid_cache.policy.restore_plan import plan_restore
from kvgrid_cache.types.rates import Meter


def meter_at(bytes_per_s):
    now = [0.0]
    meter = Meter(lambda: now[0])
    with meter.transfer(bytes_per_s):
        now[0] += 1
    return meter, now


def plan(sources, **options):
    """A chunk takes 1 s to recompute; 0.1 s from F, 1 s from E, 10 s from S, 1.5 s from M or N; U is unmeasured."""
    meters = {name: meter_at(rate)[0] for name, rate in {"F": 1500, "E": 150, "S": 15, "M": 100, "N": 100}.items()}
    fetches = [None if name == "." else (name, 150) for name in sources]
    return plan_restore(fetches, meters | {"U": Meter()}, float, **options)[:2]


def test_a_meter_counts_only_the_time_it_was_busy():
    meter, now = meter_at(100)
    now[0] += 50
    assert meter.rate == pytest.approx(100)


def test_a_stall_shows_before_its_transfer_ends():
    meter, now = meter_at(100)
    with meter.transfer(100):
        now[0] += 9
        assert meter.rate == pytest.approx(10)


@pytest.mark.parametrize(
    ("sources", "count"),
    [("FFFF", 4), ("SSSS", 0), ("FFSS", 2), ("..S.", 2), ("S" + "." * 19, 20), ("MMMM", 0), ("MNMN", 4), ("UU", 2)],
)
def test_only_what_beats_recomputing_is_restored(sources, count):
    assert plan(sources) == (0, count)


@pytest.mark.parametrize(
    ("sources", "expected"),
    [
        ("E" * 10, (5, 10)),
        ("M" * 10, (6, 10)),
        ("S" * 33, (30, 33)),
        ("SS" + "." * 8, (2, 10)),
        ("F" * 10, (0, 10)),
        ("S" * 5, (0, 0)),
        ("." * 8 + "EE", (0, 10)),
        ("E", (0, 1)),
        ("", (0, 0)),
    ],
)
def test_an_idle_engine_computes_the_front_for_as_long_as_the_tail_takes(sources, expected):
    assert plan(sources, split_costs_s=0.2) == expected


def test_a_busy_engine_leaves_the_work_to_the_drive():
    assert [plan("M" * 10, concurrent_requests=count, split_costs_s=0.2) for count in (0, 2, 50)] == [
        (6, 10),
        (0, 10),
        (0, 10),
    ]
    assert plan("S" * 10, concurrent_requests=50) == (0, 0)


def test_a_read_that_would_miss_its_deadline_becomes_a_split():
    """Reading all ten takes 15 s. The split waits 12 s for eight, and computes two in the first 2 s of that."""
    assert plan("M" * 10, concurrent_requests=2, deadline_s=15, split_costs_s=0.2) == (0, 10)
    assert plan("M" * 10, concurrent_requests=2, deadline_s=10, split_costs_s=0.2) == (2, 10)


def test_without_a_split_a_read_is_tried_only_if_some_of_it_can_arrive_in_time():
    assert plan("M" * 10, concurrent_requests=2, deadline_s=10) == (0, 10)
    assert plan("M" * 10, concurrent_requests=2, deadline_s=1) == (0, 0)


def test_reads_that_are_about_to_begin_count_as_a_backlog_unless_the_request_is_queued():
    assert plan("FFFF", backlog_bytes={"F": 15000}) == (0, 0)
    assert plan("FFFF", backlog_bytes={"F": 15000}, is_queued=True) == (0, 4)


def test_for_a_queued_request_computing_delays_all_the_others():
    assert [plan("SSSS", concurrent_requests=20, is_queued=queued) for queued in (False, True)] == [(0, 0), (0, 4)]


def test_a_splits_tail_is_no_longer_than_what_can_be_read_ahead():
    assert [plan("E" * 8, split_costs_s=0, max_tail=tail) for tail in (8, 2, 0)] == [(4, 8), (6, 8), (0, 8)]
