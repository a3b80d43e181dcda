"""Two gateways with no Redis, in front of a model that takes images and a pooling model."""

import base64
import json
import subprocess
import sys
from contextlib import suppress

import numpy as np
import openai
import psutil
import pytest

from tests.e2e.agent_runs import (
    anthropic_client,
    as_input,
    assert_same_response,
    openai_client,
    question,
    respond,
)
from tests.e2e.harness import Client, kvgrid_up, path_without
from tests.model_families import image_url
from tests.models import make_tiny_llama
from tests.support import wait_for

pytestmark = [pytest.mark.e2e, pytest.mark.long]
EMBEDDER = "org/embedder"
TEXTS = ["A fox.", question("embedding")]
MAKE_VISION_AND_EMBEDDINGS = """
import json, sys
from pathlib import Path
import torch, transformers
from tests.model_families import make_vision
root = Path(sys.argv[1])
make_vision(root / "vision")
model = transformers.AutoModel.from_pretrained(root / "embedder")
tokenizer = transformers.AutoTokenizer.from_pretrained(root / "embedder")
states = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0, -1] for text in sys.argv[2:]]
(root / "embeddings.json").write_text(json.dumps([(state / state.norm()).tolist() for state in states]))
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory, request):
    root = tmp_path_factory.mktemp("agent-routes")
    make_tiny_llama(root / "embedder")
    command = [sys.executable, "-c", MAKE_VISION_AND_EMBEDDINGS, root, *TEXTS]
    subprocess.run(command, check=True, cwd=request.config.rootpath)
    return root


@pytest.fixture(scope="module")
def grid(root):
    common = {"max_model_len": 2048, "num_gpu_blocks_override": 200}
    generating = {"served_model_name": "tiny", "enable_auto_tool_choice": True, "tool_call_parser": "hermes"}
    pooling = {"served_model_name": EMBEDDER, "runner": "pooling"}
    models = [
        {"model": str(root / "vision"), "threads": 1, "engine_args": common | generating},
        {"model": str(root / "embedder"), "threads": 1, "engine_args": common | pooling},
    ]
    tenants = {name: {"api_keys": name} for name in ("acme", "rival")}
    cache = {"dram": "64MiB", "disk": 0, "restore": "always"}
    config = {"models": models, "gateways": 2, "tenants": tenants, "admin_key": "admin", "cache": cache}
    (root / "config.yaml").write_text(json.dumps(config))
    environment = {"PATH": path_without("redis-server")}
    server = kvgrid_up(
        None, root / "cache", root / "config.yaml", key="admin", environment=environment, engine_flags=[]
    )
    server.ready()
    try:
        wait_for(lambda: "is serving" in server.output, 300)
        assert "redis-server" not in [process.name() for process in server.descendants()]
        yield server
    finally:
        server.stop()


@pytest.fixture(scope="module")
def gateways(grid):
    """Each gateway at its own port."""
    found = []
    for process in grid.descendants():
        with suppress(psutil.NoSuchProcess):
            if "Gateway" in " ".join(process.cmdline()):
                ports = [each.laddr.port for each in process.net_connections("tcp") if each.status == "LISTEN"]
                found += [Client(f"http://127.0.0.1:{port}") for port in ports]
    one, other = [client for client in found if client.healthy()]
    return one, other


def test_a_conversation_with_an_image_alternates_between_the_gateways(grid, gateways):
    clients = [openai_client(gateway, "acme") for gateway in gateways]
    image = {"type": "input_image", "image_url": image_url(0)}
    new_input = [{"role": "user", "content": [{"type": "input_text", "text": question("gateways")}, image]}]
    history = []
    previous = None
    for turn in range(4):
        client = clients[turn % 2]
        prompt = {"input": new_input, "previous_response_id": previous, "tools": []}
        count = client.responses.input_tokens.count(model="tiny", **prompt)
        response, member = respond(client, stream=turn < 2, **prompt)
        assert (count.input_tokens, member["stored"]) == (response.usage.input_tokens, True)
        assert (sum(member["cached"].values()) >= 512) == (turn > 0)
        reference, _ = respond(client, input=history + new_input, tools=[], extra_body={"cache_salt": f"s{turn}"})
        assert_same_response(response, reference)
        history += new_input + as_input(response)
        new_input = [{"role": "user", "content": "Go on."}]
        previous = response.id

    with pytest.raises(openai.NotFoundError):
        respond(openai_client(grid, "rival"), input="Go on.", previous_response_id=previous)
    assert [client.responses.retrieve(previous).id for client in clients] == [previous] * 2
    Client(gateways[0].url, "admin").post("/cache/evict", {"tenant": "acme"})
    with pytest.raises(openai.NotFoundError):
        clients[1].responses.retrieve(previous)


def test_an_image_that_was_counted_is_still_sent_to_the_engine(grid):
    client = anthropic_client(grid, "acme")
    source = {"type": "base64", "media_type": "image/png", "data": image_url(1).partition(",")[2]}
    prompt = {"model": "tiny", "messages": [{"role": "user", "content": [{"type": "image", "source": source}]}]}
    count = client.messages.count_tokens(**prompt)
    usage = client.messages.create(**prompt, max_tokens=2).usage
    assert count.input_tokens == usage.input_tokens + (usage.cache_creation_input_tokens or 0) > 100


def test_a_pooling_model_gives_transformers_embeddings_and_is_billed(grid, root):
    def billed():
        return grid.http.get("/cache/usage").json()["tenants"]["rival"]["prompt_tokens"]

    client = openai_client(grid, "rival")
    expected = json.loads((root / "embeddings.json").read_text())
    before = billed()
    answers = [
        client.embeddings.create(model=EMBEDDER, input=TEXTS, encoding_format=kind) for kind in ("float", "base64")
    ]
    decoded = [np.frombuffer(base64.b64decode(each.embedding), np.float32) for each in answers[1].data]
    np.testing.assert_allclose([each.embedding for each in answers[0].data], expected, atol=1e-3)
    np.testing.assert_allclose(decoded, expected, atol=1e-3)
    wait_for(lambda: billed() - before == sum(answer.usage.prompt_tokens for answer in answers), 30)
    assert not grid.status()["degraded"]


def test_a_pooling_model_is_found_by_its_name_and_refuses_a_chat(grid):
    client = openai_client(grid, "acme")
    assert [model.id for model in client.models.list()] == ["tiny", EMBEDDER]
    assert client.models.retrieve(EMBEDDER).id == grid.http.get(f"/v1/models/{EMBEDDER}").json()["id"] == EMBEDDER
    with pytest.raises(openai.NotFoundError, match="not a pooling model"):
        client.embeddings.create(model="tiny", input="Hello")
    body = {"model": EMBEDDER, "messages": [{"role": "user", "content": "Hello"}], "input": "Hello", "max_tokens": 1}
    for path in ("/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"):
        refused = grid.http.post(path, json=body)
        assert (refused.status_code, "is a pooling model" in refused.json()["error"]["message"]) == (404, True)
        assert ("type" in refused.json()) == ("messages" in path)
