"""The errors that cross module boundaries."""


class SetupError(Exception):
    """Something an operator must fix. The message names the cause and the fix, and is shown without a traceback."""


class CorruptChunk(OSError):
    """A chunk's bytes could not be read, or failed their checksum."""
