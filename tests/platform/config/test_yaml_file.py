"""Config files as people save, paste and edit them."""

import pytest

from kvgrid.tools.doctor.usable_settings import separate
from kvgrid.tools.up.config_file import read_config
from kvgrid.tools.up.overrides import override
from kvgrid_cache.types.errors import SetupError

SERVE_CONFIG = """\
http_options:
  port: 8001
applications:
  - import_path: kvgrid.app:build
    args:
      models:
        - model: org/model
          engine_args: {max_model_len: 4096}
"""


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        path = tmp_path / "serve.yaml"
        path.write_bytes(text.encode(encoding))
        file = read_config(path)
        return file.port, override(file.arguments, {}, {}, {}, [])

    return read


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (SERVE_CONFIG.replace("\n", "\r\n"), "utf-8-sig"),
        (SERVE_CONFIG, "utf-16"),
        (SERVE_CONFIG.replace("8001", '"8001"').replace("4096", '"4096"'), "utf-8"),
        (SERVE_CONFIG + "      cache:\n        # dram: 1GiB\n      limits:\n", "utf-8"),
        (SERVE_CONFIG + "# a\u00a0comment\n", "utf-8"),
    ],
)
def test_a_file_gives_the_same_settings_however_it_is_saved(read, text, encoding):
    port, settings = read(text, encoding)
    assert (port, settings.models[0].engine_args) == (8001, ["--max-model-len=4096"])
    assert settings == read(SERVE_CONFIG)[1]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("port: ", "port:\u00a0", "line 2 .*no-break"),
        ("  port", "\u00a0\u00a0port", "line 2 .*no-break"),
        ("org/model", "org/model\u200b", "line 7 .*zero-width"),
        ("  port", "\tport", "line 2 .*a tab"),
        ("port: ", "port:", "http_options must be a mapping"),
        ("8001", "true", "port must be a number"),
        ("8001", "8001\n  port: 8002", "line 3 .*'port' is given twice"),
        ("{max", "{<<: {seed: 1, seed: 2}, max", "'seed' is given twice"),
        ("4096", "2026-13-01", "looks like a date"),
        ("models:", "cache: 64GiB\n      models:", "cache: must be a mapping"),
        ("models:", "tenants:\n      models:", "tenants: "),  # a server without tenants may need no key
    ],
)
def test_a_slip_is_named(read, old, new, message):
    with pytest.raises(SetupError, match=message):
        read(SERVE_CONFIG.replace(old, new))


def test_a_key_may_override_one_that_an_anchor_brings_in(read):
    anchors = "a: {b: {c: &inner {<<: {port: 1}, port: 8002}}}\nhttp_options:\n  <<: *inner"
    assert read(SERVE_CONFIG.replace("http_options:\n  port: 8001", anchors))[0] == 8002


def test_doctor_takes_an_empty_section_and_names_an_argument_that_is_given_twice():
    model = {"model": "org/model", "engine_args": {"max_model_len": 1, "max-model-len": 2}}
    (problem,) = separate({"models": [model], "cache": None}).problems
    assert "are the same argument" in problem
