"""What a shard reports about itself. These members appear under the same names in the answer of /cache/status."""

from typing import NotRequired, TypedDict


class TierStatus(TypedDict):
    """How full one tier of one node is."""

    capacity_bytes: int
    used_bytes: int
    chunks: int
    kept_bytes: int
    """Bytes of the prefixes that an operator has pinned."""
    by_tenant: dict[str, int]
    """Bytes held, by the tenant's tag in hex."""
    evictions: int


class DiskStatus(TierStatus):
    """How full and how healthy a node's drives are."""

    unread_slots: int
    """Slots of an earlier run that the drives have yet to read. Their chunks are misses until then."""
    direct_io: bool
    corrupt_chunks: int
    last_corrupt_at: float | None
    """In seconds since 1970."""
    writes_over_budget: int
    read_bytes_per_s: float | None


class TransferTotals(TypedDict):
    """The transfers of one kind since the shard started. Each transfer is one chunk."""

    transfers: int
    bytes: int
    seconds: float


class IoStatus(TypedDict):
    """A shard's transfers, by kind."""

    disk_read: TransferTotals
    disk_write: TransferTotals
    remote_read: TransferTotals


class WriteStatus(TypedDict):
    """How many new chunks have reached a disk, are on their way, or were given up."""

    done: int
    pending: int
    dropped: int


class SharedStatus(TypedDict):
    """One shard's view of the shared tier. The sizes are the whole tier's, and the counts are this shard's."""

    location: str
    available: bool
    """Whether requests look chunks up in it."""
    capacity_bytes: int
    """0 until the tier has answered."""
    used_bytes: int
    """An upper bound."""
    erasing: bool
    """Whether chunks that an operator has removed may still lie in it. They do not hit."""
    evictions: int
    corrupt_chunks: int
    read_bytes_per_s: float | None
    read: TransferTotals
    write: TransferTotals
    writes: WriteStatus


class PeerStatus(TypedDict):
    """How a shard's fetches from one other shard have gone."""

    node: str
    transport: str | None
    transport_error: str | None
    bytes_per_s: float | None
    bytes_fetched: int
    corrupt_chunks: int
    failing: bool


class EnginesStatus(TypedDict):
    """What the node's engines hold of the arena."""

    engines: int
    leases: int
    write_slots: int
    quarantined_slots: int
    """Slots under a lease that is older than five minutes."""


class CacheStatus(EnginesStatus):
    """The state of one node's cache."""

    id: str
    node: str
    problems: list[str]
    dram: TierStatus
    disk: DiskStatus
    shared: NotRequired[SharedStatus]
    """Only with `cache.shared`."""
    io: IoStatus
    pins: dict[str, float]
    """When each of the operator's pins ends, in seconds since 1970."""
    writes: WriteStatus
    reads_in_flight: int
    pinned_slots: int
    """Arena slots that are in use, other than the engines' write slots. It does not count the operator's pins."""
    draining: bool
    loans: int
    """Batches of slots that this shard holds while other shards fetch them."""
    transports: list[str]
    nixl_error: str | None
    peers: list[PeerStatus]


class ShardStatus(CacheStatus):
    """What the shard actor's `status` returns: the state of its cache, and where its process runs."""

    pid: int
    address: str


class SpreadCounts(TypedDict):
    """How many chunks a shard has copied to other disks, and how many it should have copied but could not."""

    moved: int
    not_moved: int
