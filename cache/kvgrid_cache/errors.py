"""The one error that is shown to users without a traceback."""


class SetupError(Exception):
    """Something an operator must fix. The message names the cause and the fix."""
