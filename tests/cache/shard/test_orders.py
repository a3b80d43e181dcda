import itertools
import json
import tarfile
from pathlib import Path

import msgspec

from kvgrid_cache.shard.orders import OrderBook, PinOrder
from kvgrid_cache.shard.pins import PINS_FILE, Pin, Pins

DAY = 86_400


def test_books_agree_whatever_the_order_in_which_they_learn():
    changes = [{"p": PinOrder(until=50)}, {"p": PinOrder(until=60)}, {"p": PinOrder(until=0, at=3)}]
    changes.append({"q": PinOrder(until=70, at=1)})
    outcomes = set()
    for shuffled in itertools.permutations(changes):
        book = OrderBook(lambda: 10)
        for change in shuffled:
            book.merge(change)
        outcomes.add((book.digest, *book.in_force()))
    assert [names for _, *names in outcomes] == [["q"]]


def test_the_end_of_a_pin_is_remembered_for_as_long_as_the_pin_would_have_lasted():
    now = [0]
    book = OrderBook(lambda: now[0])
    for until in (30 * DAY, 60, 0):
        book.merge({"p": book.stamp(PinOrder(until=until), "p")})
    for now[0], remembered in ((30 * DAY - 1, True), (30 * DAY, False)):
        book.forget_old()
        assert (bool(book.by_name), bool(book.digest), book.in_force()) == (remembered, remembered, {})


def test_the_releases_pins_open_whole_and_the_release_can_read_what_is_saved(tmp_path):
    with tarfile.open(Path(__file__).parents[2] / "released/f25a8d7/cache.tar.xz") as archive:
        member = next(member for member in archive if member.name.endswith(PINS_FILE))
        stored = archive.extractfile(member).read()
    (tmp_path / PINS_FILE).write_bytes(stored)
    released = msgspec.json.decode(stored, type=dict[str, Pin])
    pins = Pins([], tmp_path, lambda: 1)
    assert released and {name: Pin(pin.keys, pin.until) for name, pin in pins.by_name.items()} == released

    pins.set("ended", None)
    pins.save()
    assert json.loads((tmp_path / PINS_FILE).read_text()).keys() == {*released, "ended"}
    saved = msgspec.json.decode((tmp_path / PINS_FILE).read_bytes(), type=dict[str, Pin])
    assert saved == released | {"ended": Pin([], until=0)}
