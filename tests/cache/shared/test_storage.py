"""Folders and buckets whose file system or client fails."""

import errno
import os
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from botocore.exceptions import EndpointConnectionError, HTTPClientError, NoCredentialsError

from kvgrid_cache.shared import s3
from kvgrid_cache.shared.folder import Folder
from tests.support import eventually


def bucket_with(monkeypatch, *errors):
    """Each new client fails with the next of `errors`."""
    clients = [Mock(put_object=Mock(side_effect=error)) for error in errors]
    monkeypatch.setattr(s3, "_new_client", Mock(side_effect=clients))
    return s3.Bucket("s3://kv")


def test_credentials_that_were_missing_are_looked_for_again(monkeypatch):
    bucket = bucket_with(monkeypatch, NoCredentialsError(), None)
    with pytest.raises(OSError, match="Unable to locate credentials"):
        bucket.mark("a")
    bucket.mark("a")


@pytest.mark.parametrize(
    ("error", "shown"),
    [
        (EndpointConnectionError(endpoint_url="http://me:hunter2@127.0.0.1:9000/kv"), "@127.0.0.1:9000/kv"),
        (HTTPClientError(error="Invalid header value b'hunter2\\n'"), "Invalid header value"),
    ],
)
def test_an_error_shows_no_secret(monkeypatch, error, shown):
    with pytest.raises(OSError, match=shown) as failure:
        bucket_with(monkeypatch, error).mark("a")
    assert "hunter2" not in str(failure.value)


def test_two_threads_may_be_refused_direct_io_at_once(tmp_path, monkeypatch):
    folder = Folder(tmp_path)
    real_open = os.open

    def refuse_direct_io(path, flags, mode):
        if flags & os.O_DIRECT:
            folder._direct = 0  # as the other thread does
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return real_open(path, flags, mode)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", refuse_direct_io)
        folder.mark("ledger/a")
    assert folder.list("ledger") == ["a"]


async def test_a_new_tier_on_a_full_file_system_gets_its_cap_once_there_is_room(clusters, monkeypatch):
    usage = SimpleNamespace(free=0)
    monkeypatch.setattr("kvgrid_cache.shared.folder.shutil", SimpleNamespace(disk_usage=lambda _: usage))
    shard = await clusters(capacity=None, waits=False)
    await eventually(lambda: any("No space left" in problem for problem in shard.status()["problems"]))
    usage.free = 1 << 30
    await eventually(lambda: shard.status()["shared"]["capacity_bytes"] == 1 << 29)
