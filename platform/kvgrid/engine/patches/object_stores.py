"""Makes clients for object stores with the private functions of the Run:ai streamer, through which vLLM reads them.

A client of kvgrid's own could reach another endpoint, or use other credentials, than the one that reads the weights.
The streamer is an optional package, so it is imported only when a model needs it.
"""

from importlib import import_module
from typing import Any


def s3_client() -> Any:
    """A boto3 client."""
    return import_module("runai_model_streamer_s3.files.files")._build_s3_client(None)


def gcs_client() -> Any:
    """A client of google-cloud-storage."""
    return import_module("runai_model_streamer_gcs.files.files")._create_client()
