"""The base class and the field types with which kvgrid checks what users write: configs, options and admin requests."""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    ValidationError,
    model_validator,
)
from pydantic_core import InitErrorDetails

from kvgrid.units import parse_size
from kvgrid_cache.types.errors import SetupError

MIB = 1 << 20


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


def _refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number, and not true or false")
    return value


NotBool = BeforeValidator(_refuse_bool)
"""Pydantic alone would read `true` as the number 1."""
Commas = BeforeValidator(_split_commas)
"""Lets a user write a list as `1,2,4`, or as one number."""
Size = Annotated[int, BeforeValidator(parse_size)]
"""Bytes, which a user may write as `20GiB`."""
Key = Annotated[str, BeforeValidator(_check_key)]
"""An API key or an admin key."""
Names = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(as_list)]
Count = Annotated[int, NotBool, Field(ge=1)]


def under_a_mebibyte(key: str, size: int | None) -> Iterator[str]:
    if size is not None and size < MIB:
        yield f"{key} is {size} bytes, and must be at least 1MiB; is its unit missing?"


def list_problems(error: ValidationError, within: str = "") -> list[str]:
    """Each problem after the path of its field. It leaves out the field's value, which might be a secret."""
    problems = []
    for problem in error.errors():
        path = ".".join(str(part) for part in (within, *problem["loc"]) if part != "")
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "model_type":  # pydantic would name the class
            message = "must be a mapping of keys to values"
        problems.append(": ".join(part for part in (path, message) if part))
    return problems


def problems_of(error: ValidationError) -> str:
    return "; ".join(list_problems(error))


def _problem(message: str, path: tuple[str | int, ...] = ()) -> InitErrorDetails:
    return InitErrorDetails(type="value_error", loc=path, input=None, ctx={"error": ValueError(message)})


def refuse_all(messages: Iterable[str]) -> None:
    """For validators. Raises one error with all the messages, if there are any, so that a user sees them at once."""
    problems = [_problem(message) for message in messages]
    if problems:
        raise ValidationError.from_exception_data("settings", problems)


class Section(BaseModel):
    """An immutable group of settings that refuses unknown keys, and suggests the key that the user meant."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)
    hints: ClassVar[Mapping[str, str]] = {}
    """What to say about an unknown key, where the most similar key would mislead."""

    @model_validator(mode="wrap")
    @classmethod
    def _name_unknown_keys(cls, data: object, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """It reports the problems of the known keys too."""
        if isinstance(data, Mapping):
            data = {key: value for key, value in data.items() if not cls.is_empty_section(key, value)}
        if not isinstance(data, Mapping) or data.keys() <= cls.model_fields.keys():
            return validate(data)
        problems = [_problem(cls._about_unknown(key, data[key])) for key in data if key not in cls.model_fields]
        try:
            validate({key: value for key, value in data.items() if key in cls.model_fields})
        except ValidationError as error:
            problems += [_problem(each["msg"].removeprefix("Value error, "), each["loc"]) for each in error.errors()]
        raise ValidationError.from_exception_data(cls.__name__, problems)

    @classmethod
    def is_empty_section(cls, key: str, value: object) -> bool:
        """YAML reads a section whose keys are all commented out as null. It then has its defaults."""
        return value is None and key in cls.model_fields and isinstance(cls.model_fields[key].default, Section)

    @classmethod
    def _about_unknown(cls, key: object, value: object) -> str:
        if key in cls.hints:
            return f"unknown key {key!r}; {cls.hints[str(key)]}"
        # YAML reads `{api_keys: a, b}` as a key `b` with no value. Such a key may be a secret, so hide it.
        name = "with no value (does a list lack its brackets?)" if value is None else repr(key)
        return f"unknown key {name}; {suggest(str(key), cls.model_fields)}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        """In a rolling update, an earlier release sends settings that lack the newer keys."""
        for name, field in type(self).model_fields.items():
            if name not in state["__dict__"]:
                state["__dict__"][name] = field.get_default(call_default_factory=True)
        super().__setstate__(state)

    @classmethod
    def parse(cls, arguments: object) -> Self:
        """Like `model_validate`, but raises a `SetupError` with the short message of `problems_of`."""
        try:
            return cls.model_validate(arguments)
        except ValidationError as error:
            raise SetupError(f"Invalid configuration: {problems_of(error)}") from None
