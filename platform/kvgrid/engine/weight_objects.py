"""Identifies the weights in an object store without downloading them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from kvgrid.engine.patches.object_stores import gcs_client, s3_client
from kvgrid.weights import UnknownWeights

_WEIGHTS = ".safetensors"
"""vLLM streams only these, and only from the top of the model's folder."""
_S3_ETAG = re.compile(r"(?!0{32})[0-9a-f]{32}(-\d+)?")
"""A digest, and the number of parts if the upload had several. A store that keeps no digests may report zeros."""


class WeightObject(NamedTuple):
    """One object, as the store lists it."""

    content: str
    """It differs between any two objects whose bytes differ."""
    written: str
    """It changes with each write, even one that puts earlier bytes back."""


def list_weights(url: str) -> dict[str, WeightObject]:
    """The weights of the model at `url`, by name. Raises `UnknownWeights` if the store cannot identify them all."""
    scheme, _, path = url.partition("://")
    bucket, _, folder = path.rstrip("/").partition("/")
    prefix = f"{folder}/" if folder else ""
    list_folder = {"s3": _list_s3, "gs": _list_gcs}.get(scheme)
    if list_folder is None:
        raise UnknownWeights(f"kvgrid cannot identify the content of weights at {scheme}:// addresses")
    try:
        objects = {key.removeprefix(prefix): listed for key, listed in list_folder(bucket, prefix)}
    except UnknownWeights:
        raise
    except Exception as error:  # each client has errors of its own, whose text may hold a signed URL
        raise UnknownWeights(f"the object store did not list the model's weights ({type(error).__name__})") from error
    if not objects:
        raise UnknownWeights(f"the object store lists no {_WEIGHTS} files for the model")
    return objects


def _list_s3(bucket: str, prefix: str) -> Iterator[tuple[str, WeightObject]]:
    pages = s3_client().get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix, Delimiter="/")
    for page in pages:
        for entry in page.get("Contents", []):
            if not entry["Key"].endswith(_WEIGHTS):
                continue
            etag = entry.get("ETag", "").strip('"').lower()
            if not _S3_ETAG.fullmatch(etag):
                raise UnknownWeights("the object store's ETags are no digests, so they cannot be part of the key")
            yield entry["Key"], WeightObject(f"s3:{entry['Size']}:{etag}", str(entry["LastModified"]))


def _list_gcs(bucket: str, prefix: str) -> Iterator[tuple[str, WeightObject]]:
    for blob in gcs_client().bucket(bucket).list_blobs(prefix=prefix, delimiter="/"):
        if not blob.name.endswith(_WEIGHTS):
            continue
        if not blob.generation or not blob.crc32c:
            raise UnknownWeights("the object store gives no generation and checksum, which must be part of the key")
        # Objects with different names can have the same generation, and a checksum alone is too short.
        yield blob.name, WeightObject(f"gs:{blob.size}:{blob.generation}:{blob.crc32c}", str(blob.generation))
