from unittest.mock import Mock

from kvgrid.gateway import pool_split
from kvgrid.gateway.pool_split import SplitLog, describe_split
from kvgrid.messages import Geometry
from kvgrid_router.cost import Candidate
from kvgrid_router.roster import Roster

USUAL = {"the file model.safetensors": "1", "dtype": "2"}
STRAY = USUAL | {"the file training_args.bin": "3"}


def roster(**identities):
    """One replica on each node. It bypasses the cache if its identity is None."""
    metadata = {}
    for node, identity in identities.items():
        geometry = identity and Geometry(repr(identity).encode(), 16, 32, 1, identity=tuple(identity.items()))
        metadata[f"on-{node}"] = {"geometry": geometry}
    return Roster(candidates=[Candidate(f"on-{node}", node) for node in identities], metadata=metadata)


def test_a_split_names_the_odd_nodes_and_what_differs_there():
    assert describe_split("m", roster(a=USUAL, b=USUAL, c=None)) is None
    split = describe_split("m", roster(a=STRAY, b=USUAL, c=USUAL, d={"dtype": "other"}))
    assert "The pool of m is split: its replicas have 3 namespaces" in split
    assert "Unlike on node b, c, the model on node a has the file training_args.bin." in split
    assert "on node d lacks the file model.safetensors, and differs in dtype." in split


def test_other_weights_in_many_files_make_a_short_message():
    old, new = ({f"the file {number:03}": content for number in range(163)} for content in "ab")
    assert "the file 004 and 158 more." in describe_split("m", roster(a=old, b=new))


def test_a_split_is_logged_once(monkeypatch):
    monkeypatch.setattr(pool_split, "logger", Mock())
    log = SplitLog()
    rosters = [roster(a=USUAL), roster(a=USUAL, b=STRAY), roster(a=USUAL, b=STRAY), roster(a=USUAL, b=USUAL)]
    assert [log.check("m", each) for each in rosters] == [False, True, True, False]
    pool_split.logger.warning.assert_called_once_with(describe_split("m", rosters[1]))
