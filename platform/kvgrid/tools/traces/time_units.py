"""The unit of a trace's timestamps. Published traces use different units under the same name, and do not state them."""

from typing import Literal, NamedTuple

TimeUnit = Literal["s", "ms", "us", "ns"]
UNITS_PER_SECOND: dict[TimeUnit, int] = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_NAMES: dict[TimeUnit, str] = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}

# The years 2020 and 2050, in seconds since 1970. No timestamp lies between them in two of the units.
_EARLIEST_DATE_S = 1_577_836_800
_LATEST_DATE_S = 2_524_608_000


class AssumedUnit(NamedTuple):
    """A unit that the user has not given, and so must be told of."""

    unit: TimeUnit
    reason: str

    @property
    def note(self) -> str:
        return (
            f"The trace's timestamps are read as {_NAMES[self.unit]}, {self.reason}. "
            "If they are not, give --trace-time-unit s, ms, us or ns."
        )


def assume_unit(earliest_timestamp: float, is_bailian: bool) -> AssumedUnit:
    for unit, per_second in UNITS_PER_SECOND.items():
        if _EARLIEST_DATE_S <= earliest_timestamp / per_second < _LATEST_DATE_S:
            return AssumedUnit(unit, "since they then count from 1970 to a recent date")
    if is_bailian:
        return AssumedUnit("s", "as in Bailian's format")
    return AssumedUnit("ms", "as in Mooncake's format")
