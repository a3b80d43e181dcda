"""Converts a whole file, whichever of the forms it has, and words the report."""

import textwrap
from pathlib import Path
from typing import Any, NamedTuple

from kvgrid.config.manifests import SERVE_CONFIG_KEY, mappings_in, ray_services, serve_config_of
from kvgrid.config.settings import REDIS_URL_VARIABLE, Settings
from kvgrid.config.yaml_file import read_documents
from kvgrid.tools.convert.application import ApplicationConverter, is_llm_application
from kvgrid.tools.convert.engine import drop_what_vllm_lacks
from kvgrid.tools.convert.fields import Fields, Heading, Note
from kvgrid.tools.convert.files import dump_yaml
from kvgrid.tools.convert.ray_service import adapt_pods, add_redis
from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

_REPORT_WIDTH = 116


class Conversion(NamedTuple):
    """kvgrid's config as YAML, and what the user must know of it."""

    text: str
    notes: list[Note]


def convert_file(path: Path, image: str | None = None, redis_url: str | None = None) -> Conversion:
    """The result has the form of the input, except that bare arguments become a Serve config."""
    documents = read_documents(path)
    notes: list[Note] = []
    converter = ApplicationConverter(path.parent, notes)
    holder, serve_config = _find_llm_config(documents, path)
    is_ray_service = holder.get("kind") == "RayService"
    if image is not None and not is_ray_service:
        raise SetupError(f"--image is for a RayService, and {path} holds none.")

    if serve_config is None:
        bare = {"llm_configs": [holder]} if "model_loading_config" in holder else holder
        converter.convert_arguments(Fields(bare, "", notes))
        converted: JsonObject = {"applications": [converter.application({"name": "kvgrid"})]}
    else:
        converted = converter.convert_serve_config(serve_config)
    arguments = converter.arguments
    if redis_url is not None:
        arguments["redis_url"] = redis_url
    if is_ray_service:
        adapt_pods(holder, image, notes)
        documents += add_redis(holder, arguments, notes)

    drop_what_vllm_lacks(converter.engines)
    try:
        Settings.parse(arguments)
    except SetupError as error:
        raise SetupError(f"{path} does not convert to a valid config. {error}") from None
    notes += _general_notes(arguments)
    if is_ray_service:
        holder["spec"][SERVE_CONFIG_KEY] = dump_yaml([converted])
    else:
        documents = [converted if document is holder else document for document in documents]
    return Conversion(dump_yaml(documents), list(dict.fromkeys(notes)))


def _find_llm_config(documents: list[Any], path: Path) -> tuple[JsonObject, JsonObject | None]:
    """The document or manifest to convert, and its Serve config. That is None if the document has only arguments."""
    found: list[tuple[JsonObject, JsonObject | None]] = []
    for document in mappings_in(documents):
        if "model_loading_config" in document or is_llm_application({"args": document}):
            found.append((document, None))
        elif _has_llm_application(document):
            found.append((document, document))
    for ray_service in ray_services(documents):
        serve_config = serve_config_of(ray_service, path)
        if serve_config is not None and _has_llm_application(serve_config):
            found.append((ray_service, serve_config))
    if len(found) > 1:
        raise SetupError(f"{path} holds {len(found)} configs of Ray Serve LLM. Convert one at a time.")
    if not found:
        raise SetupError(
            f"{path} holds no config of Ray Serve LLM: no llm_configs, at its top or in an application's args. "
            "If yours is built in Python, docs/migrating.md says how to write it to a file."
        )
    return found[0]


def _has_llm_application(serve_config: JsonObject) -> bool:
    return any(map(is_llm_application, mappings_in(serve_config.get("applications"))))


def _general_notes(arguments: JsonObject) -> list[Note]:
    routes = "kvgrid does not serve /v1/audio/transcriptions or /v1/score, and fetches images only from allowed hosts."
    notes = [Note(Heading.CHANGED, "", routes)]
    if any(not model.keys() & {"device", "accelerator_type", "gpu_fraction"} for model in arguments["models"]):
        text = (
            "A model with no accelerator_type runs on the CPU if the cluster has no GPU. `device: cuda` waits for one."
        )
        notes.append(Note(Heading.CHANGED, "", text))
    if "dirs" not in arguments.get("cache", {}):
        text = "Set cache.dirs to your NVMe drives. Otherwise the cache takes half the free space under ~/.cache."
        notes.append(Note(Heading.TO_DO, "", text))
    if "redis_url" not in arguments:
        text = f"On more than one node, set redis_url, or give every node {REDIS_URL_VARIABLE}."
        notes.append(Note(Heading.TO_DO, "", text))
    return notes


def report(notes: list[Note]) -> list[str]:
    """The notes under their headings. No line holds a character that could end a YAML comment."""
    lines = []
    for heading in Heading:
        items = [
            ": ".join(filter(None, (note.path.rstrip(":"), note.text))) for note in notes if note.heading == heading
        ]
        if items:
            lines.append(f"{heading}:")
        for item in items:
            printable = "".join(character if character.isprintable() else " " for character in item)
            lines += textwrap.wrap(
                printable,
                _REPORT_WIDTH,
                initial_indent="  - ",
                subsequent_indent="    ",
                break_long_words=False,
                break_on_hyphens=False,
            )
    return lines
