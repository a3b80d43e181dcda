"""The requests that prove one model. They only record what happened, and the tests judge it."""

import random

from kvgrid.engine.without_gpu.engine import describe
from tests.large_models.executor import ANSWER_TOKEN
from tests.large_models.outcomes import Page

TAIL_TOKENS = 37
_VOCABULARY = range(10, 1000)


async def round_trip(rig, depths):
    """Stores a prompt of so many chunks and a little more, and restores it and its relatives from disk."""
    chunk_tokens = rig.geometry.chunk_tokens
    stored_tokens = depths * chunk_tokens
    words = random.Random(0)
    prompt = words.choices(_VOCABULARY, k=stored_tokens + TAIL_TOKENS)
    next_turn = [*prompt, ANSWER_TOKEN, *words.choices(_VOCABULARY, k=chunk_tokens)]
    chunks = len(rig.geometry.groups.needed(0, depths + 1))
    await rig.start(dram_chunks=chunks * 3 // 2 + 2 * rig.geometry.groups.count, disk_chunks=3 * chunks)

    outcomes = {"first": await rig.run(prompt)}
    stored_bytes = _bytes_on_disk(rig, prompt)
    await rig.wipe_all_but_disk()
    outcomes["again"] = await rig.run(prompt)
    await rig.wipe_engine()
    outcomes["next turn"] = await rig.run(next_turn)
    await rig.wipe_all_but_disk()
    outcomes["next turn again"] = await rig.run(next_turn)

    relatives = {
        "last stored token differs": _with_other_token(prompt, stored_tokens - 1),
        "first token after them differs": _with_other_token(prompt, stored_tokens),
    }
    for name, relative in relatives.items():
        await rig.wipe_engine()
        outcomes[name] = await rig.run(relative, stores=False)

    page = _last_page(rig, stored_tokens + chunk_tokens)
    controls = {
        "page": lambda loaded: loaded == page,
        "rank": lambda loaded: loaded.worker == page.worker,
        "group": lambda loaded: loaded.group == page.group,
    }
    for name, leave_out in controls.items():
        await rig.wipe_engine()
        rig.executor.leave_out = leave_out
        outcomes[f"without a {name}"] = await rig.run(next_turn, stores=False)
    await rig.stop()
    return {
        "report": describe(rig.engine),
        "stored_tokens": stored_tokens,
        "stored_bytes": stored_bytes,
        "left_out": page,
        "outcomes": outcomes,
    }


async def conversations(rig, depths, rounds=25):
    """Prompts branch off earlier ones at and around the chunks' ends, run together, and meet partly wiped caches."""
    chunk_tokens = rig.geometry.chunk_tokens
    chance = random.Random(1)
    chunks = rig.geometry.groups.chunks_in(depths + 1)
    await rig.start(dram_chunks=5 * chunks, disk_chunks=rounds * chunks)

    def length():
        return chance.randint(1, depths) * chunk_tokens + chance.choice([-65, -3, -1, 0, 1, 2, 64, 100])

    history = [[]]
    outcomes = []
    for _ in range(rounds):
        max_tokens = chance.choice([1, 1, 6, 70])
        prompts = []
        for _ in range(chance.randint(1, 3)):
            earlier = chance.choice(history[-6:])
            kept = chance.choice([earlier, earlier, earlier[: length()]])
            tokens = length()
            prompts.append((kept + chance.choices(_VOCABULARY, k=tokens))[:tokens])
        outcomes += await rig.run_together(prompts, max_tokens)
        history += [prompt + [ANSWER_TOKEN] * max_tokens for prompt in prompts]
        if chance.random() < 0.5:
            await rig.wipe_engine()
    await rig.stop()
    return {"report": describe(rig.engine), "outcomes": outcomes, "rejected_tokens": rig.executor.rejected_tokens}


def _with_other_token(prompt, position):
    return [*prompt[:position], _VOCABULARY.stop, *prompt[position + 1 :]]


def _last_page(rig, tokens):
    """On the last worker, the first KV group's last layer's page for the last of these tokens."""
    layers = rig.executor.layers[-1]
    layer = [layer for layer in layers if layer.group == layers[0].group][-1]
    block_tokens = rig.core.scheduler.kv_cache_config.kv_cache_groups[layer.group].block_size
    return Page(layer.worker, layer.group, layer.name, (tokens - 1) // block_tokens)


def _bytes_on_disk(rig, prompt):
    """For each depth, the bytes of the chunks of full attention and of all other chunks."""
    groups = rig.geometry.groups
    keys = rig.keys(prompt)
    by_depth = [{"full": 0, "other": 0} for _ in range(groups.depths_in(keys))]
    for position, key in enumerate(keys):
        if location := rig.shard.store.disk.find(key):
            kind = "other" if groups.window_of(position) else "full"
            by_depth[groups.depth_of(position)][kind] += location.slot.chunk.size
    return by_depth
