import pytest

from kvgrid.config.settings import Limits, Settings
from kvgrid.gateway.errors import Refusal
from kvgrid.gateway.waiting_room import WaitingRoom


def test_one_tenants_queue_is_not_anothers_and_a_forgotten_permit_frees_itself():
    room = WaitingRoom(Limits(queued_requests=2))
    permits = [room.enter("a", 0, 0), room.enter("a", 0, 0), room.enter("b", 0, 0)]
    with pytest.raises(Refusal) as refusal:
        room.enter("a", 0, 0)
    assert (refusal.value.status, refusal.value.response().headers["retry-after"]) == (429, "1")
    permits[0].release()
    del permits[1]
    assert len(room) == 1


def test_a_new_limit_counts_the_requests_that_are_already_waiting():
    room = WaitingRoom(Limits(queued_requests=1))
    permits = [room.enter("a", 0, 0)]
    room.configure(Settings.parse({"models": [{"model": "m"}], "limits": {"queued_requests": 2}}))
    permits.append(room.enter("a", 0, 0))
    with pytest.raises(Refusal, match="2 of your requests"):
        room.enter("a", 0, 0)


def test_a_tenants_waiting_bodies_may_fill_only_its_own_bytes():
    room = WaitingRoom(Limits(queued_bytes="4MiB"))
    permits = [room.enter("a", 0, 3 << 20), room.enter("b", 0, 5 << 20), room.enter("b", 0, 100)]
    with pytest.raises(Refusal, match="queued_bytes"):
        room.enter("a", 0, 2 << 20)
    permits[0].release()
    assert room.enter("a", 0, 2 << 20)


def test_a_short_body_counts_with_the_stored_conversation_that_it_names():
    room = WaitingRoom(Limits(queued_bytes="4MiB"))
    first, second = room.enter("a", 0, 100), room.enter("a", 0, 100)
    room.resize("a", first, 3 << 20)
    with pytest.raises(Refusal, match="queued_bytes"):
        room.resize("a", second, 3 << 20)
