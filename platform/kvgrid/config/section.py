"""The base class and the field types with which kvgrid checks what users write: configs, options and admin requests."""

import difflib
import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from kvgrid.units import parse_size
from kvgrid_cache.types.errors import SetupError


def suggest(name: str, known: Collection[str]) -> str:
    near = difflib.get_close_matches(name.lower(), known, n=1)
    return f"did you mean {near[0]!r}?" if near else f"the choices are {', '.join(known)}"


def as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _split_commas(value: object) -> object:
    if isinstance(value, str):
        if re.search(r",0\d\d\b", value):
            raise ValueError("commas separate the values here, so write 1000000 and not 1,000,000")
        return [part.strip() for part in value.split(",")]
    return [value] if isinstance(value, int | float) else value


def _check_key(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("must be text; put it in quotes, or YAML reads it as a number")
    if not re.fullmatch(r"[ -~]+", value.strip()):
        raise ValueError("must be one or more printable ASCII characters, as it travels in a header")
    return value.strip()


Commas = BeforeValidator(_split_commas)
Size = Annotated[int, BeforeValidator(parse_size)]
Key = Annotated[str, BeforeValidator(_check_key)]


def problems_of(error: ValidationError) -> str:
    return "; ".join(
        ": ".join(filter(None, (".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, "))))
        for problem in error.errors()
    )


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, Mapping) else ():
            if key not in cls.model_fields:
                name = "with no value (does a list lack its brackets?)" if data[key] is None else repr(key)  # a secret?
                raise ValueError(f"unknown key {name}; {suggest(str(key), cls.model_fields)}")
        return data

    @classmethod
    def parse(cls, arguments: object) -> Self:
        """Like `model_validate`, with a short message that never repeats a value, which might be a secret."""
        try:
            return cls.model_validate(arguments)
        except ValidationError as error:
            raise SetupError(f"Invalid configuration: {problems_of(error)}") from None
