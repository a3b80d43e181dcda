"""The settings of the cache, and the labels with which a node overrides them."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from kvgrid.config.section import MIB, NotBool, Section, Size, as_list, refuse_all, under_a_mebibyte
from kvgrid_cache.shared.storage import S3_SCHEME

# Labels of a Ray node. They override the budgets of its shard, and name its folder inside each cache directory.
DRAM_LABEL = "kvgrid/dram"
DISK_LABEL = "kvgrid/disk"
SUBDIR_LABEL = "kvgrid/subdir"
STORAGE_LABEL = "kvgrid/storage"
"""`true` keeps a node for its cache, and `false` lets Ray's autoscaler remove it when it is idle."""


Restore = Literal["auto", "always"]
_Directory = Annotated[str, Field(min_length=1)]


def _check_shared_location(location: str) -> str:
    """The message leaves the location out, in case it holds a password."""
    if location != location.strip():
        raise ValueError("must not begin or end with a space")
    is_address = re.match(r"[^/]*:", location)  # a URL, or a file server's HOST:/EXPORT
    if is_address and not re.fullmatch(rf"{S3_SCHEME}[\w.-]+(/[^?#]*)?", location):
        raise ValueError(
            "must be a folder or s3://BUCKET/PREFIX; a file server must be mounted first, "
            "and an S3 server's address goes in AWS_ENDPOINT_URL"
        )
    return location


SharedLocation = Annotated[_Directory, AfterValidator(_check_shared_location)]


class ScaleDownSettings(Section):
    """The `cache.scale_down` section: when an idle node gives up its shard, so that Ray's autoscaler can remove it."""

    enabled: bool = True
    idle_s: Annotated[float, NotBool] = Field(300.0, ge=1)
    drain_s: Annotated[float, NotBool] = Field(600.0, ge=1)
    wait_s: Annotated[float, NotBool] | None = Field(None, ge=1)
    """If None, the autoscaler's idle timeout and 2 minutes, or 15 minutes if that timeout cannot be read."""


class CacheSettings(Section):
    """The `cache` section: each node's budgets, and how chunks are stored, copied and restored."""

    dirs: Annotated[list[_Directory], BeforeValidator(as_list)] = Field(["~/.cache/kvgrid"], min_length=1)
    dram: Size | None = None
    """If None, each shard chooses a budget from its machine's memory."""
    disk: Size | None = None
    """If None, each shard chooses a budget from its drives' free space. 0 turns the disk tier off."""
    daily_writes: Size | None = None
    shared: SharedLocation | None = None
    """A folder or `s3://BUCKET/PREFIX` that all nodes, and other clusters, use at once."""
    shared_size: Size | None = None
    """The cap of all its users together. If None, the cap that the tier has recorded holds, or a new tier's default."""
    chunk_tokens: int = Field(256, ge=16, multiple_of=16)
    restore: Restore = "auto"
    restore_deadline_s: float = Field(10.0, gt=0)
    arena_wait_s: float = Field(10.0, ge=0, le=3600)
    io_threads: int = Field(8, ge=1, le=256)
    copies: int = Field(1, ge=1, le=3)
    transport: Literal["tcp", "ray", "nixl", "auto"] = "tcp"
    simulated_read_rate: Size | None = Field(None, gt=0)
    node_selector: dict[str, str] = Field({})
    scale_down: ScaleDownSettings = ScaleDownSettings()

    @property
    def uses_disk(self) -> bool:
        return self.disk != 0

    @model_validator(mode="after")
    def _check_budgets(self) -> Self:
        refuse_all(self._budget_problems())
        return self

    def _budget_problems(self) -> Iterator[str]:
        yield from under_a_mebibyte("dram", self.dram)
        if self.disk and self.disk < MIB * len(self.dirs):
            yield f"disk is {self.disk} bytes, and must be 0 or 1MiB per directory; is its unit missing?"
        yield from under_a_mebibyte("daily_writes", self.daily_writes)
        yield from under_a_mebibyte("shared_size", self.shared_size)
        if self.shared_size is not None and self.shared is None:
            yield "shared_size is the cap of the shared tier, so it needs shared (--shared-dir)"
        if len(set(self.dirs)) < len(self.dirs):
            yield "dirs names a directory twice"
