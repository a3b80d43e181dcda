"""What users have stored must open in every later release. `format-1.tar.xz` is such a directory: never rewrite it."""

import struct
import tarfile
from pathlib import Path

import pytest
import xxhash

from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.keys import chunk_key, engine_salt, namespace_digest
from tests.support import get, keys_of, put

STORED = keys_of("format 1", 3)


async def test_a_format_1_directory_opens_whole(stores, tmp_path):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path / "a", filter="data")
    store = await stores()
    assert len((await get(store, STORED, size=1000)).offsets) == 3
    assert store.epochs == {"disk": 7}


def test_keys_of_format_1_do_not_change():
    namespace = namespace_digest({"weights": {"model.safetensors": "00"}})
    assert (
        chunk_key(namespace, bytes(32), 0).hex() == "009f274835fb581ad2d1c0d4fdb001e30def671f3b00b5a3e92b40ebffa42433"
    )
    assert engine_salt("default", None) == "591555de9285985424791c47cfcf6b8ad772bb806df44a5c3e8ec885edfd4caa"


def test_no_client_salt_reaches_another_tenant():
    pairs = [("a", None), ("a", "b"), ("ab", None), ("a", '","'), ("a", "null"), ('a","b', None)]
    assert len({engine_salt(*pair) for pair in pairs}) == len(pairs)


@pytest.mark.parametrize("name", ["chunks.kvg", "manifest.kvg"])
async def test_a_file_of_a_later_format_is_refused_and_left_alone(stores, tmp_path, name):
    path, header = tmp_path / "a" / name, struct.pack("<8sI", b"KVGRID\r\n", 2)
    path.parent.mkdir()
    path.write_bytes(content := header + xxhash.xxh3_64_digest(header) + b"the future")
    with pytest.raises(SetupError, match=f"{name} has format 2"):
        await stores()
    assert path.read_bytes() == content


async def test_records_are_not_believed_without_their_manifest(stores, tmp_path):
    store = await stores()
    await put(store, STORED)
    await store.flush()
    manifest = tmp_path / "a" / "manifest.kvg"
    manifest.write_bytes(manifest.read_bytes().replace(b"extents", b"extentz"))
    store = await stores()
    await put(store, keys_of("new", 1))
    await store.flush()
    assert list((await stores()).disk) == keys_of("new", 1)
