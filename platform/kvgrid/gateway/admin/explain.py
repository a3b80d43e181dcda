"""The two halves of the answer of /cache/explain: where a prefix lies, and where its request would go."""

from itertools import groupby
from typing import NamedTuple

from kvgrid.gateway.admin.answers import Holder, Route, RouteCandidate, Stretch
from kvgrid.gateway.backend import Backend
from kvgrid.messages import Geometry
from kvgrid_cache.index.feed import SHARED
from kvgrid_cache.index.holder_table import bits_of
from kvgrid_cache.index.mirror import Mirror
from kvgrid_cache.shard.results import SurveyResult
from kvgrid_cache.types.chunk import Tier
from kvgrid_router.cost import Prompt
from kvgrid_router.router import REASONS


class Place(NamedTuple):
    """One place where a chunk lies."""

    tier: Tier
    name: str
    """The replica's id for HBM, and the node's for DRAM and disk."""


_SHARED_TIER = Place(Tier.REMOTE, SHARED)


def locate_chunks(keys: list[bytes], mirror: Mirror, surveys: list[SurveyResult]) -> list[list[Place]]:
    """The places of each key: the replicas that the index names, and each node's nearest tier as its shard says.

    A chunk that some shard can fetch, though the index and the shards know of no node that holds it, is in the shared
    tier.
    """
    places = []
    for position, key in enumerate(keys):
        indexed = [mirror.by_bit[bit] for bit in bits_of(mirror.holders(key))]
        in_engines = [Place(tier, owner.name) for owner, tier in indexed if tier is Tier.HBM]
        on_nodes = []
        for survey in surveys:
            tier = survey.staged.tiers[position]
            if tier is Tier.DRAM or tier is Tier.DISK:
                on_nodes.append(Place(tier, survey.node))
        is_on_a_node = bool(on_nodes) or len(indexed) > len(in_engines)
        if not is_on_a_node and any(survey.staged.tiers[position] is Tier.REMOTE for survey in surveys):
            on_nodes.append(_SHARED_TIER)
        places.append(sorted(in_engines) + sorted(on_nodes))
    return places


def stretches(places: list[list[Place]], geometry: Geometry) -> list[Stretch]:
    """Joins neighbouring chunks that lie in the same places. Of several KV groups, the one used in routing is shown."""
    found = []
    start = 0
    for held_by, chunks in groupby(geometry.groups.routing_keys(places)):
        end = start + len(list(chunks)) * geometry.chunk_tokens
        found.append(Stretch(start=start, end=end, held_by=[_holder(place) for place in held_by]))
        start = end
    return found


def preview_route(backend: Backend, prompt: Prompt) -> Route:
    """What the router would decide. It leaves no trace in later decisions."""
    decision = backend.router.decide(prompt, backend.router.heard_from(backend.replicas.ranks), counts=False)
    candidates = [
        RouteCandidate(
            replica=estimate.replica,
            node=estimate.node,
            hbm_tokens=estimate.hbm_chunks * prompt.chunk_tokens,
            queue_s=decision.queued_s(estimate.replica),
            restore_s=estimate.restore_s,
            prefill_s=estimate.prefill_s,
        )
        for estimate in decision.forecast.estimates
    ]
    return Route(
        replica=decision.ranking[0] if decision.ranking else None,
        reason=decision.reason,
        why=REASONS[decision.reason],
        candidates=candidates,
    )


def _holder(place: Place) -> Holder:
    if place.tier is Tier.HBM:
        return Holder(tier=place.tier, replica=place.name)
    if place == _SHARED_TIER:
        return Holder(tier=place.tier)
    return Holder(tier=place.tier, node=place.name)
