"""What the choice between restoring and recomputing charges. A shard makes that choice, and the router predicts it."""

from kvgrid_cache.types.rates import PrefillCost

MAX_CONCURRENT_REQUESTS = 3
"""Computing delays an engine's other requests, of which this many are counted."""
MIN_SPLIT_GAIN = 0.05
"""A split must promise to save 5% of the time, since the rates are only estimates."""
_SPLIT_TRIP_S = 0.01
_SPLIT_STEP_TOKENS = 64


def split_overhead_s(prefill: PrefillCost) -> float:
    """A split is one more request. It costs a trip to the engine, and a step in which the weights are read."""
    return _SPLIT_TRIP_S + prefill.seconds(0, _SPLIT_STEP_TOKENS)
