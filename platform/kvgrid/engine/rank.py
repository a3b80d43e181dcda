"""One data-parallel rank of an engine, as the replica sees it. Importing this module does not import vLLM."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass

from kvgrid.engine.connector.control import ControlClient
from kvgrid.engine.prefill_meter import PrefillMeter

current_rank: ContextVar[int | None] = ContextVar("kvgrid_rank", default=None)
"""The rank that serves this task's call. None if the engine has one rank, or if vLLM chooses."""


@dataclass
class EngineRank:
    """The means to ask one rank's scheduler, and what is known of its speed."""

    control: ControlClient
    prefill_meter: PrefillMeter
    keeps_prefixes: bool
    reset_hbm: Callable[[bool], Awaitable[bool]]
    """Preempts the rank's requests, and empties its cache. With True it also resets the connector.

    It raises, or returns False, while a transfer is in flight.
    """
