"""How the commands name a node."""

_SHOWN_CHARACTERS = 12


def short_node_id(node_id: str) -> str:
    """The start of Ray's id for a node. `kvgrid cache drain` takes it in place of the whole."""
    return node_id[:_SHOWN_CHARACTERS]
