"""Starts a model as `kvgrid up`, a gateway and a replica do, but with no Ray and no shard, and answers one prompt.

Its arguments are the model's settings as JSON, and the file for the result.
"""

import asyncio
import json
import sys
from array import array
from pathlib import Path

from kvgrid.config.settings import CacheSettings, ModelSettings
from kvgrid.engine.environment import prepare_process
from kvgrid.engine.token_cache import TokenCache
from kvgrid.messages import Call
from kvgrid.weights import fetch_model


async def serve(model):
    from vllm import SamplingParams

    from kvgrid.engine.launcher import launch
    from kvgrid.engine.render.renderer import Renderer

    renderer = await Renderer.start(model, TokenCache(0))
    engine = await launch(model, CacheSettings(disk=0, arena_wait_s=0), "\0no shard", 1)
    async with engine.resources:
        call = Call("POST", "/v1/completions", [], b"", "acme")
        geometry = engine.geometry or engine.routing.geometry
        tokenised = await renderer.tokenise(call, {"prompt": "Name three colours."}, geometry, None)
        prompt = {"prompt_token_ids": array("I", tokenised.token_ids[0]).tolist()}
        outputs = [out async for out in engine.llm.generate(prompt, SamplingParams(temperature=0, max_tokens=8), "r")]
    return {
        "bypass": engine.bypass,
        "namespace": geometry.namespace.hex(),
        "routed_chunks": engine.routing and engine.routing.capacity,
        "answer": list(outputs[-1].outputs[0].token_ids),
    }


if __name__ == "__main__":
    settings = ModelSettings.model_validate_json(sys.argv[1])
    prepare_process(on_gpu=False, threads=1)
    fetch_model(settings, weights=True)
    Path(sys.argv[2]).write_text(json.dumps(asyncio.run(serve(settings))))
