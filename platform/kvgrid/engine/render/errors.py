"""What the renderer raises. The gateway imports this before it may import vLLM."""


class PromptTooLong(Exception):
    """A prompt exceeds the model's context. The message is vLLM's."""

    def __init__(self, message: str, parameter: str) -> None:
        super().__init__(message)
        self.parameter = parameter
