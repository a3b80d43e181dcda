import pytest

from kvgrid.units import parse_seconds, parse_size


@pytest.mark.parametrize(
    ("written", "size"), [(4096, 4096), ("20GB", 20 * 10**9), ("1.5 GiB", 3 << 29), ("512mib", 1 << 29), ("2T", 2e12)]
)
def test_sizes_read_as_people_type_them(written, size):
    assert parse_size(written) == size


def test_lifetimes_read_as_people_type_them():
    assert [parse_seconds(text) for text in (90, "90s", "1.5 M", "2h", "7d")] == [90, 90, 90, 7200, 604_800]
    with pytest.raises(ValueError, match="like 90s"):
        parse_seconds("soon")
