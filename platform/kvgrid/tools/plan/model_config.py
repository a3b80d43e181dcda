"""Looks up the settings in a model's config."""

from collections.abc import Iterator

from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

_DEFAULTS_BY_MODEL_TYPE: dict[str, JsonObject] = {
    "gemma3_text": {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096},
}
"""The published configs leave out the keys that have these values."""


class ModelConfig:
    """Looks up a language model's settings, which model families name in different ways.

    A multimodal config's nested language model overrides the top level. A key whose value is null counts as absent.
    """

    def __init__(self, config_json: JsonObject) -> None:
        merged = config_json
        for name in ("text_config", "llm_config", "language_config"):
            if isinstance(config_json.get(name), dict):
                merged = config_json | config_json[name]
                break
        given = {name: value for name, value in merged.items() if value is not None}
        defaults = _DEFAULTS_BY_MODEL_TYPE.get(str(given.get("model_type")), {})
        self._values: JsonObject = defaults | given

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def get(self, *names: str, default: object = None) -> object:
        """The value under the first of the names that the config has."""
        return self._values.get(self._first_present(names), default)

    def section(self, *names: str) -> JsonObject:
        """A nested object. It is empty if the config has none under these names."""
        value = self.get(*names)
        return value if isinstance(value, dict) else {}

    def count(self, *names: str, default: int | None = None) -> int:
        """Like `get`, for a positive integer. 0 is allowed only where it is the default."""
        name = self._first_present(names)
        value = self._values.get(name, default)
        if value is None:
            raise SetupError(f"The model's config has no {name}.")
        minimum = 0 if default == 0 else 1
        if type(value) is not int or value < minimum:
            raise SetupError(f"The model's config has {name} = {value!r}, which is not a positive whole number.")
        return value

    def layer_count(self) -> int:
        blocks = self.get("block_configs")
        listed = len(blocks) if isinstance(blocks, list) and blocks else None
        return self.count("num_hidden_layers", "n_layer", "n_layers", "num_layers", default=listed)

    def of_layer(self, layer: int) -> "ModelConfig":
        """The settings of one layer, where `per_layer_config` gives it some of its own."""
        for index, overrides in self.section("per_layer_config").items():
            if index.isdecimal() and int(index) == layer and isinstance(overrides, dict):
                own = ModelConfig({})
                own._values = {name: value for name, value in (self._values | overrides).items() if value is not None}
                return own
        return self

    def _first_present(self, names: tuple[str, ...]) -> str:
        return next((name for name in names if name in self._values), names[0])
