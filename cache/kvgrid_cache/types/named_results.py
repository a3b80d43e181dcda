"""Lets an actor return a NamedTuple to a caller of another release. Importing this module does not import Ray."""

import copyreg
from typing import TypeVar

Result = TypeVar("Result", bound=tuple[object, ...])


def sent_as_tuple(result_type: type[Result]) -> type[Result]:
    """Makes Ray send a method's NamedTuple result as a plain tuple, which a release without that class can read.

    The caller's proxy, in `named_actor.py`, gives the fields their names again.
    """
    copyreg.dispatch_table[result_type] = lambda result: (tuple, (tuple(result),))
    return result_type
