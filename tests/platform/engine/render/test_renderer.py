"""What the gateway hands to a replica in place of a prompt."""

import asyncio
import base64
import io
import json
from array import array

import pytest

from kvgrid.config.settings import ModelSettings
from kvgrid.engine.environment import prepare_process
from kvgrid.engine.render.errors import PromptTooLong
from kvgrid.engine.token_cache import TokenCache
from kvgrid.messages import Call, Geometry
from kvgrid_cache.types.keys import engine_salt
from tests.models import make_tiny_llama

pytestmark = pytest.mark.e2e
GEOMETRY = Geometry(b"namespace", 16, 32, 1024)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_tiny_llama(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def tokenise(model):
    with pytest.MonkeyPatch.context() as patch, asyncio.Runner() as runner:
        patch.setenv("KVGRID_PORTABLE_CPU", "1")
        prepare_process(on_gpu=False)
        from kvgrid.engine.render.renderer import Renderer, init_render_app_state

        async def init_with_embeddings(config, *others):
            """vLLM refuses this flag on the portable CPU, but rendering runs no model."""
            config.model_config.enable_prompt_embeds = True
            await init_render_app_state(config, *others)

        patch.setattr("kvgrid.engine.render.renderer.init_render_app_state", init_with_embeddings)
        flags = ["--served-model-name=tiny", "--max-model-len=100"]
        renderer = runner.run(Renderer.start(ModelSettings(model=str(model), engine_args=flags), TokenCache(1 << 20)))
        yield lambda path, geometry=GEOMETRY, **fields: runner.run(
            renderer.tokenise(Call("POST", path, [], b"", "acme"), fields, geometry, None)
        )


def test_a_completions_prompt_leaves_its_body_whether_it_is_text_or_ids(tokenise):
    text = tokenise("/v1/completions", prompt="Hello there. " * 20, max_tokens=3)
    (packed,) = text.token_ids
    assert json.loads(text.short_body) == {"prompt": [0], "max_tokens": 3}
    assert (text.tokens, len(text.keys)) == (len(packed) // 4, len(packed) // 4 // 32)
    assert text.keys
    assert tokenise("/v1/completions", prompt=array("I", packed).tolist(), max_tokens=3) == text


@pytest.mark.parametrize(("tokens", "depths"), [(64, 1), (65, 2)])
def test_keys_look_ahead_if_the_engines_do(tokenise, tokens, depths):
    from kvgrid.engine.hashing import block_hashes, chunk_keys

    geometry = GEOMETRY._replace(lookahead_tokens=1)
    token_ids = list(range(tokens))
    hashes = block_hashes(token_ids, 16, engine_salt("acme", None), lookahead=1)
    keys = tokenise("/v1/completions", geometry, prompt=token_ids).keys
    assert (keys, len(keys)) == (chunk_keys(hashes, geometry), depths)


def test_several_prompts_keep_their_order(tokenise):
    found = tokenise("/v1/completions", prompt=[[5, 6], [7]])
    assert [array("I", packed).tolist() for packed in found.token_ids] == [[5, 6], [7]]


@pytest.mark.parametrize(
    "fields",
    [{"prompt": [-1]}, {"prompt": [1.5]}, {"model": "other"}, {"max_tokens": "many"}],
    ids=str,
)
def test_a_request_that_vllm_refuses_is_left_whole_so_that_the_error_is_vllms(tokenise, fields):
    assert tokenise("/v1/completions", **{"prompt": [5]} | fields) is None


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/completions", {"prompt": [5] * 101}),
        ("/v1/completions", {"prompt": ["Hello", "word " * 200]}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "word " * 10_000}]}),
        ("/v1/messages", {"model": "tiny", "max_tokens": 1, "messages": [{"role": "user", "content": "word " * 200}]}),
        ("/v1/responses", {"input": "word " * 200}),
    ],
)
def test_a_prompt_beyond_the_context_is_told_from_other_errors(tokenise, path, fields):
    with pytest.raises(PromptTooLong, match="maximum context length is 100 tokens"):
        tokenise(path, **fields)


@pytest.mark.parametrize("fields", [{"echo": True}, {"truncate_prompt_tokens": 1}], ids=str)
def test_a_request_that_needs_its_own_prompt_keeps_it(tokenise, fields):
    found = tokenise("/v1/completions", prompt="Hello there", **fields)
    assert (found.token_ids, found.short_body) == ([], None)


def test_a_chat_with_embeddings_is_not_replaced_by_its_placeholder_ids(tokenise, model):
    import torch

    saved = io.BytesIO()
    torch.save(torch.zeros(3, json.loads((model / "config.json").read_text())["hidden_size"]), saved)
    text = {"type": "text", "text": "Hello"}
    embeddings = {"type": "prompt_embeds", "data": base64.b64encode(saved.getvalue()).decode()}
    assert tokenise("/v1/chat/completions", messages=[{"role": "user", "content": [text]}]).token_ids
    assert not tokenise("/v1/chat/completions", messages=[{"role": "user", "content": [text, embeddings]}]).token_ids
