"""Converts `model_loading_config`: a model's name, and where its weights are."""

import re

from kvgrid.tools.convert.fields import Fields, Heading
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

_ANONYMOUS = re.compile(r"(s3|gs)://anonymous@(.*)")
_AZURE = re.compile(r"(?:azure|abfss)://([^@/]+)@([^./]+)\.[^/]*(.*)")
_REASONS = {"tokenizer_source": "Ray never reads it. To use another tokenizer, set engine_args.tokenizer."}


def convert_source(loading: Fields, variables: dict[str, str]) -> JsonObject:
    """Returns `model` and `alias`. What vLLM needs to read the source is added to `variables`."""
    model_id = loading.take("model_id", str)
    if not model_id:
        raise SetupError(f"{loading.path_of('model_id')} is missing.")
    if isinstance(loading.left.get("model_source"), dict):
        mirror = loading.section("model_source")
        source = mirror.take("bucket_uri", str)
        mirror.drop_rest({"extra_files": "kvgrid downloads no other files. Put them in the image, or on a volume."})
    else:
        source = loading.take("model_source", str)
    if source and "://" in source:
        source = _for_streamer(source, loading, variables)
    loading.drop_rest(_REASONS)
    if not source or source == model_id:
        return {"model": model_id}
    return {"model": source, "alias": model_id}


def _for_streamer(url: str, loading: Fields, variables: dict[str, str]) -> str:
    """Ray copies a bucket to each node with clients of its own. vLLM streams from it, and reads other forms of URL."""
    text = "vLLM streams the weights at each start, and keeps no copy. Every node needs `pip install 'vllm[runai]'`."
    if anonymous := _ANONYMOUS.fullmatch(url):
        scheme, location = anonymous.groups()
        url = f"{scheme}://{location}"
        if scheme == "s3":
            variables["RUNAI_STREAMER_S3_UNSIGNED"] = "1"
        else:
            text += " It reads the bucket with the node's credentials, and not anonymously."
    elif azure := _AZURE.fullmatch(url):
        container, account, path = azure.groups()
        url = f"az://{container}{path}"
        variables["AZURE_STORAGE_ACCOUNT_NAME"] = account
        text += " kvgrid cannot identify weights in Azure, so it caches this model only if you mount them as a folder."
    loading.note(Heading.CHANGED, "model_source", text)
    return url
