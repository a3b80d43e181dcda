"""What every stage is told."""

import msgspec


class Options(msgspec.Struct, frozen=True):
    """The command line's choices, and whether there is a GPU."""

    on_gpu: bool
    cache_dir: str
    """A folder on the drive to measure."""
    trace: str | None = None
    engine_flags: list[str] = []
    """They follow the stage's own flags, and so override them."""
