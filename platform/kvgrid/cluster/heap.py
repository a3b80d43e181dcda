"""Keeps Python's garbage collector from pausing a process that has imported vLLM."""

import gc

_OBJECTS_PER_COLLECTION = 50_000
"""With Python's own 700, requests in progress outlive two collections, and so soon cause a full one."""


def settle_heap() -> None:
    """Call it once a process has started. A full collection then leaves out all that exists by now."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
