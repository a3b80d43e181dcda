import pytest

from kvgrid_cache.rates import Meter, worth_restoring


def meter_at(bytes_per_s):
    now = [0.0]
    meter = Meter(lambda: now[0])
    with meter.transfer(bytes_per_s):
        now[0] += 1
    return meter, now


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
    """A chunk takes 1 s to recompute; 0.1 s from F, 10 s from S, 1.5 s from M or N, and U is unmeasured."""
    meters = {name: meter_at(rate)[0] for name, rate in {"F": 1500, "S": 15, "M": 100, "N": 100}.items()}
    fetches = [None if name == "." else (name, 150) for name in sources]
    assert worth_restoring(fetches, meters | {"U": Meter()}, float) == count
