"""The interface of the place that keeps responses. It sees only digests and encrypted bytes.

A record has two parts. Its *response* is what a client retrieves. Its *turn* is what the response added to its
conversation, so a conversation is the chain of turns that the `parent` links give, and each turn is stored once.

A response is *dropped* when it is deleted, expires or must make room. Its turn stays for as long as a later response
needs it, so no drop breaks a conversation that goes on.
"""

from typing import Any, Literal, NamedTuple, Protocol

RECORD_OVERHEAD_BYTES = 512
"""What a record costs besides its two parts. It counts toward the budget."""
MAX_DROPS = 256
"""One call drops at most so many responses, so that it holds up nobody for long."""

Outcome = Literal["stored", "no_parent", "no_room", "purged"]


class Record(NamedTuple):
    """One response, as it is kept."""

    name: str
    parent: str
    """The name of the record whose turn comes before this one's, or an empty string."""
    turn: bytes
    response: bytes


class Terms(NamedTuple):
    """The caller's clock and settings. They travel with each call, so that a change of settings holds at once."""

    now_ms: int
    lifetime_ms: int
    budget_bytes: int


class Records(Protocol):
    """Each call is atomic, and raises ConnectionError if it gets no answer. `tenant` is a digest of a tenant's name."""

    async def put(self, terms: Terms, tenant: str, record: Record, began_ms: int, /) -> Outcome:
        """Stores a record, unless the tenant was purged since its request began.

        To make room it drops expired responses, and then the oldest of whichever tenant holds the most bytes.
        """

    async def response(self, terms: Terms, tenant: str, name: str, /) -> bytes | None:
        """None if it has been dropped, or has expired."""

    async def turns(self, terms: Terms, tenant: str, name: str, /) -> list[bytes]:
        """The response's turn and all before it, newest first. Empty where `response` gives None."""

    async def delete(self, terms: Terms, tenant: str, name: str, /) -> bool:
        """Drops a response, and returns whether it was there."""

    async def purge(self, terms: Terms, tenant: str, /) -> None:
        """Removes all records of a tenant."""

    async def trim(self, terms: Terms, /) -> bool:
        """Drops what has expired or exceeds the budget. Returns whether there is more to drop."""


class RecordsHost(Protocol):
    """The actor that keeps the records of an application with no Redis, which is the supervisor."""

    async def responses(self, method: str, *arguments: object) -> Any:
        """Calls a method of its `Records`, on the actor's event loop."""
