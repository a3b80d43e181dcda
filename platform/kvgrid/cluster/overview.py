"""What the supervisor adds to /cache/status. The `kvgrid` command reads it too, so this module does not import Ray."""

from typing import Literal, TypedDict

NodeState = Literal["kept", "idle", "draining", "drained", "released", "gone"]


class NodeNote(TypedDict):
    """What is happening to a node that is draining, or that has no replica in a cluster with an autoscaler."""

    node: str
    state: NodeState
    detail: str
    """Why, or how far it has got, in words."""


class PinDetails(TypedDict):
    """What a pin holds. All members are None for a pin that release f25a8d7 has set."""

    tenant: str | None
    model: str | None
    tokens: int | None
    bytes: int | None


class Overview(TypedDict):
    """These members appear under the same names in the answer of /cache/status."""

    nodes: list[NodeNote]
    pin_details: dict[str, PinDetails]
