import http.server
import secrets
import shutil
import threading

import pytest

from tests.e2e.families.conftest import CHUNK
from tests.e2e.families.test_families import keeping_chunks
from tests.e2e.harness import assert_same, hits, tokens
from tests.model_families import image_url

pytestmark = pytest.mark.e2e


def about(url, salt, model="vision", **part):
    image = {"type": "image_url", "image_url": url and {"url": url}} | part
    content = [{"type": "text", "text": "Look. " * 40}, image, {"type": "text", "text": "What is it? " * 10}]
    options = {"max_tokens": 3, "temperature": 0, "logprobs": True, "cache_salt": salt}
    return {"model": model, "messages": [{"role": "user", "content": content}], **options}


def ask(grid, *arguments, **options):
    return grid.post("/v1/chat/completions", about(*arguments, **options))


def logprobs(answer):
    return pytest.approx([token["logprob"] for token in answer["choices"][0]["logprobs"]["content"]], abs=1e-3)


def test_an_adapter_is_known_by_its_content_and_not_by_its_name_or_path(grid):
    prompt = tokens(5 * CHUNK + 5)
    grid.complete(prompt, model="red")
    for model, expected in [("blue", 0), ("vision", 0), ("crimson", 5 * CHUNK), ("blue", 5 * CHUNK)]:
        grid.clear("hbm", "dram")
        answer = grid.complete(prompt, model=model)
        assert_same(answer, grid.uncached(prompt, model=model))
        assert hits(answer) == expected
    assert (
        grid.post("/cache/explain", {"request": {"model": "red", "prompt": prompt}})["restorable_tokens"] == 5 * CHUNK
    )


def test_new_weights_at_an_adapters_path_do_not_reach_the_cache_under_its_old_digest(grid):
    prompt = tokens(3 * CHUNK + 5)
    reference = grid.uncached(prompt, model="red")
    shutil.copytree(grid.models / "blue", grid.models / "crimson", dirs_exist_ok=True)
    grid.uncached(prompt, model="blue")  # takes the one place for an active adapter
    grid.complete(prompt, model="crimson")
    grid.clear("hbm", "dram")
    answer = grid.complete(prompt, model="red")
    assert hits(answer) == 3 * CHUNK
    assert_same(answer, reference)


@pytest.mark.parametrize(("tier", "model"), [("disk", "vision"), ("remote", "red")])
def test_an_image_is_restored_and_another_image_is_not(grid, tier, model):
    salt = secrets.token_hex()
    with keeping_chunks(grid, "vision", tier):
        cold = ask(grid, image_url(0), salt, model)
        grid.clear("hbm", "dram")
        again = ask(grid, image_url(0), salt, model)
        grid.clear("hbm", "dram")
        other = ask(grid, image_url(1), salt, model)
    assert again["kvgrid"]["cached"][tier] == cold["usage"]["prompt_tokens"] // CHUNK * CHUNK >= 3 * CHUNK
    assert logprobs(again) == logprobs(cold).expected != logprobs(other)
    assert logprobs(other) == logprobs(ask(grid, image_url(1), secrets.token_hex(), model)).expected
    assert hits(other) == CHUNK  # the text before the image


def test_a_clients_name_for_an_image_is_not_believed(grid):
    salt = secrets.token_hex()
    ask(grid, image_url(2), salt, uuid="same")
    grid.clear("hbm", "dram")
    answer = ask(grid, image_url(3), salt, uuid="same")
    assert logprobs(answer) == logprobs(ask(grid, image_url(3), secrets.token_hex())).expected
    assert hits(answer) == CHUNK
    refused = grid.http.post("/v1/chat/completions", json=about(None, salt, uuid="same"))
    assert (refused.status_code, "in full" in refused.text) == (400, True)


def test_no_media_url_is_fetched_by_default(grid):
    fetched = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            fetched.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.png"
        typeless = {"model": "vision", "messages": [{"role": "user", "content": [{"image_url": url}]}]}
        refusals = [grid.http.post("/v1/chat/completions", json=body) for body in (about(url, "s"), typeless)]
        server.shutdown()
    assert [(r.status_code, "allowed_media_domains" in r.text) for r in refusals] == [(400, True)] * 2
    assert not fetched
