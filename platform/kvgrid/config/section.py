"""The base class and the field types with which kvgrid checks what users write: configs, options and admin requests."""

import difflib
import re
from collections.abc import Collection, Mapping
from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from kvgrid.units import parse_size
from kvgrid_cache.types.errors import SetupError


def suggest(name: str, known: Collection[str]) -> str:
    """The end of an error message about an unknown name: the closest known name, or else all of them."""
    closest = difflib.get_close_matches(name.lower(), known, n=1)
    if closest:
        return f"did you mean {closest[0]!r}?"
    return f"the choices are {', '.join(known)}"


def as_list(value: object) -> object:
    """Lets a user write one string where a list is expected."""
    return [value] if isinstance(value, str) else value


def _split_commas(value: object) -> object:
    if isinstance(value, str):
        if re.search(r",0\d\d\b", value):
            raise ValueError("commas separate the values here, so write 1000000 and not 1,000,000")
        return [part.strip() for part in value.split(",")]
    if isinstance(value, int | float):
        return [value]
    return value


def _check_key(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("must be text; put it in quotes, or YAML reads it as a number")
    key = value.strip()
    if not re.fullmatch(r"[ -~]+", key):
        raise ValueError("must be one or more printable ASCII characters, as it travels in a header")
    return key


Commas = BeforeValidator(_split_commas)
"""Lets a user write a list as `1,2,4`, or as one number."""
Size = Annotated[int, BeforeValidator(parse_size)]
"""Bytes, which a user may write as `20GiB`."""
Key = Annotated[str, BeforeValidator(_check_key)]
"""An API key or an admin key."""


def problems_of(error: ValidationError) -> str:
    """Lists each problem after the path of its field. It leaves out the field's value, which might be a secret."""
    problems = []
    for problem in error.errors():
        path = ".".join(str(part) for part in problem["loc"])
        message = problem["msg"].removeprefix("Value error, ")
        problems.append(": ".join(part for part in (path, message) if part))
    return "; ".join(problems)


class Section(BaseModel):
    """An immutable group of settings that refuses unknown keys, and suggests the key that the user meant."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, data: object) -> object:
        if not isinstance(data, Mapping):
            return data
        for key, value in data.items():
            if key not in cls.model_fields:
                # YAML reads `{api_keys: a, b}` as a key `b` with no value. Such a key may be a secret, so hide it.
                name = "with no value (does a list lack its brackets?)" if value is None else repr(key)
                raise ValueError(f"unknown key {name}; {suggest(str(key), cls.model_fields)}")
        return data

    @classmethod
    def parse(cls, arguments: object) -> Self:
        """Like `model_validate`, but raises a `SetupError` with the short message of `problems_of`."""
        try:
            return cls.model_validate(arguments)
        except ValidationError as error:
            raise SetupError(f"Invalid configuration: {problems_of(error)}") from None
