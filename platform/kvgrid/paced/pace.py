"""How long a GPU takes over a model's steps, and where a model folder says so."""

import json
from pathlib import Path
from typing import Annotated

import msgspec

from kvgrid_cache.types.errors import SetupError

CONFIG_KEY = "kvgrid_pace"
ANSWER_WORD = " simulated"
"""All that a paced model says, again and again."""
TINY_KV_BYTES_PER_TOKEN = 128
"""Of the model that stands in: one layer, one head of 16 channels, a key and a value in float32."""

_Seconds = Annotated[float, msgspec.Meta(ge=0)]
_Count = Annotated[int, msgspec.Meta(gt=0)]


class Pace(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The costs and limits of one model on one GPU, which a paced engine simulates. Sizes are the real model's."""

    name: str
    step_s: _Seconds
    """Every step costs this much, mostly to read the weights."""
    token_s: _Seconds
    """One new token passing through the weights."""
    pair_s: _Seconds
    """One new token attending to one earlier token."""
    context_token_s: _Seconds
    """Reading one token's KV from HBM."""
    pcie_bytes_per_s: _Count
    kv_bytes_per_token: _Count
    hidden_size: _Count
    context_tokens: _Count
    memory_bytes: _Count
    reserved_bytes: _Count
    """The memory that weights and activations take."""
    max_num_batched_tokens: _Count
    max_num_seqs: _Count

    @property
    def scale(self) -> float:
        """How many real bytes one byte of the tiny model's KV stands for."""
        return self.kv_bytes_per_token / TINY_KV_BYTES_PER_TOKEN

    @property
    def served_name(self) -> str:
        return "simulated-" + self.name.replace(":", "-")

    def shrink(self, real_bytes: float) -> int:
        """The tiny model's bytes that stand for these."""
        return int(real_bytes / self.scale)

    def request_s(self, context: int, new: int) -> float:
        """What one request adds to a step that computes `new` tokens after `context` earlier ones."""
        pairs = new * (context + new / 2)
        return self.token_s * new + self.pair_s * pairs + self.context_token_s * context


def read_pace(model: str) -> Pace | None:
    """None unless the model is a paced model's folder."""
    path = Path(model, "config.json")
    try:
        fields = json.loads(path.read_bytes())[CONFIG_KEY]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    try:
        return msgspec.convert(fields, Pace)
    except msgspec.ValidationError as error:
        raise SetupError(f"{path} has an invalid {CONFIG_KEY}: {error}") from None
