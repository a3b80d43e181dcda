"""How many bytes of KV a token takes."""

from math import ceil
from typing import NamedTuple


class Window(NamedTuple):
    """Layers that keep only the end of a sequence."""

    tokens: int
    bytes_per_token: float
    chunk_tokens: int | None = None
    """A window is stored in whole chunks of this size. None in a guess."""


class Guess(NamedTuple):
    """Says why a size comes from the model's config and not from vLLM, and what the guess may have missed."""

    reason: str
    unknown_keys: list[str]
    """The config's keys that the guess does not understand, and whose names suggest that they change the KV size."""


class KvShape(NamedTuple):
    """Describes the size of a model's KV, for all ranks together, as a chunk holds it."""

    attention: str
    """MHA, GQA or MLA."""
    kv_dtype: str
    hidden_size: int
    full_bytes_per_token: int
    """Of the layers whose KV is stored for every token."""
    windows: list[Window]
    states: list[Window]
    """The recurrent states. Each is stored like a window of one chunk. A guess has none."""
    bypass: str | None
    """Why kvgrid serves this model without its tiers by default, if it does."""
    notes: list[str]
    """Sentences for the user about what the sizes leave out."""
    guess: Guess | None
    """None if vLLM gave the sizes."""

    @property
    def window_bytes_per_token(self) -> int:
        return ceil(sum(window.bytes_per_token for window in self.windows))

    @property
    def window_tokens(self) -> int | None:
        """The length of the longest window."""
        return max((window.tokens for window in self.windows), default=None)

    @property
    def state_bytes(self) -> int:
        """Of the recurrent layers, for each point at which a hit can end."""
        return round(sum(state.tokens * state.bytes_per_token for state in self.states))

    @property
    def bytes_per_token(self) -> int:
        return self.full_bytes_per_token + self.window_bytes_per_token
