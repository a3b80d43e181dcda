"""Records what the installed kvgrid stores and computes, so that the tests can hold later code to it."""

import argparse
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path

from kvgrid.engine.environment import prepare_process
from tests.e2e.families import conftest as families
from tests.e2e.harness import kvgrid_up, tiers
from tests.e2e.one_node.conftest import BUDGETS, TENANTS
from tests.models import make_tiny_llama
from tests.released import formula, keys
from tests.released.stored import ROOT, recorded
from tests.support import wait_for

_PROMPT = [23, 24, 255, 256] + [1000 + position * position % 37 for position in range(516)]
"""Two chunks and a little more. Few distinct tokens, and one prompt for all senders, keep the archive small."""
_SENDERS = {
    "plain": ("default", {}),
    "cache salt": ("default", {"cache_salt": "pepper"}),
    "tenant": ("acme", {}),
    "tenant and cache salt": ("acme", {"cache_salt": "pepper"}),
}
_SITE_CUSTOMIZE = """
import json, pathlib
from kvgrid_cache import keys

def save_and_digest(identity, digest=keys.namespace_digest):
    namespace = digest(identity)
    pathlib.Path(__file__).with_name(namespace.hex() + ".json").write_text(json.dumps(identity))
    return namespace

keys.namespace_digest = save_and_digest
"""


@contextmanager
def serving(model, scratch, *options, **keywords):
    """Runs `kvgrid up`. Yields the server, and what each of its engines hashed, by the namespace that this gave."""
    hook = scratch / "hook"
    hook.mkdir()
    (hook / "sitecustomize.py").write_text(_SITE_CUSTOMIZE)
    environment = {"PYTHONPATH": os.pathsep.join(filter(None, [str(hook), os.environ.get("PYTHONPATH")]))}
    server = kvgrid_up(model, scratch / "cache", *options, environment=environment, **keywords).ready()
    try:
        wait_for(lambda: "is serving" in server.output, 300)
        yield server, {path.stem: json.loads(path.read_text()) for path in hook.glob("*.json")}
    finally:
        server.stop()


def _without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def record_cache(release, scratch):
    """The cache directory of the tiny Llama, and the answers of the run that filled it."""
    config = scratch / "config.yaml"
    config.write_text(json.dumps({"tenants": TENANTS}))
    model = make_tiny_llama(scratch / "model")
    requests = {}
    with serving(model, scratch, config, *BUDGETS, "--admin-key", "admin", key="admin") as (server, identities):
        for name, (tenant, fields) in _SENDERS.items():
            answer = server.complete(_PROMPT, headers={"x-kvgrid-tenant": tenant}, logprobs=5, **fields)
            assert answer["kvgrid"]["cached"] == tiers()
            choices = [{"text": choice["text"], "logprobs": choice["logprobs"]} for choice in answer["choices"]]
            requests[name] = {"tenant": tenant, "fields": fields, "answer": {"choices": choices}}
        pin = server.post("/cache/pin", {"request": {"prompt": _PROMPT}, "ttl": "365d"})["pin"]
        server.flush()
        (shard,) = server.status()["shards"]
    with tarfile.open(ROOT / release / "cache.tar.xz", "w:xz") as archive:
        for path in sorted((scratch / "cache").iterdir()):
            archive.add(path, path.name, filter=_without_owner)
    ((namespace, identity),) = identities.items()
    assert formula.pin_name(identity, model, _PROMPT) == pin
    return {
        "namespace": namespace,
        "identity": identity,
        "shard": shard["id"],
        "chunks": shard["disk"]["chunks"],
        "pin": pin,
        "prompt": _PROMPT,
        "requests": requests,
    }


def record_keys(release, scratch):
    """Digests that need no engine. They build on the namespace and the layout that `record_cache` saw."""
    prepare_process(on_gpu=False)
    run = recorded(release, "cache")
    model = make_tiny_llama(scratch / "model")
    layout = run["identity"]["layout"]
    return {
        "namespaces": {name: keys.namespace(model, layout, flags) for name, flags in keys.ENGINE_ARGS.items()},
        "chunk_keys": {name: keys.chunk_keys(prompt, run["namespace"]) for name, prompt in keys.PROMPTS.items()},
        "weights": keys.weights_digest(keys.write_model_files(scratch / "files")),
        "adapter": keys.adapter_digest(keys.write_adapter_files(scratch / "adapter")),
        "tags": keys.tags(run["namespace"]),
    }


def record_families(release, scratch):
    """What real engines of the other model families hash into their namespaces."""
    names = [name for name in families.ENGINE_ARGS if name not in families.LONG]
    subprocess.run([sys.executable, "-c", families.MAKE_MODELS, scratch, *names], check=True)
    models = []
    for name in names:
        engine_args = {"served_model_name": name, "max_model_len": 1024} | families.ENGINE_ARGS[name]
        if name == "vision":
            engine_args["lora_modules"] = [f"red={scratch / 'red'}"]
        models.append({"model": str(scratch / name), "threads": 1, "engine_args": engine_args})
    cache = {"dram": "256MiB", "disk": "512MiB", "chunk_tokens": families.CHUNK}
    config = scratch / "config.yaml"
    config.write_text(json.dumps({"models": models, "cache": cache}))
    by_family = {}
    with serving(None, scratch, config, engine_flags=[]) as (server, identities):
        for name in names:
            weights = formula.file_digests(scratch / name, ["model.safetensors"])
            (by_family[name],) = [each for each in identities.values() if weights.items() <= each["weights"].items()]
        for served, family, adapter in [*((name, name, None) for name in names), ("red", "vision", scratch / "red")]:
            pin = server.post("/cache/pin", {"request": {"model": served, "prompt": _PROMPT}, "ttl": 60})["pin"]
            assert pin == formula.pin_name(by_family[family], scratch / family, _PROMPT, adapter), served
    return by_family


def main():
    parts = {"cache": record_cache, "keys": record_keys, "families": record_families}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", help="the name of its folder, such as its commit")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    (ROOT / options.release).mkdir(exist_ok=True)
    for part in options.only:
        path = ROOT / options.release / f"{part}.json"
        if path.exists():
            print(f"kept {path}")
            continue
        with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
            result = parts[part](options.release, Path(scratch))
        lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in result.items()]
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        print(f"wrote {path}")


if __name__ == "__main__":
    main()
