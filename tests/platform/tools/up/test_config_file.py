import pytest
import yaml

from kvgrid.tools.up.config_file import read_config
from kvgrid_cache.types.errors import SetupError

CLEAN = "models:\n  - model: org/model\n\ncache:\n  dram: 1GiB\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "c.yaml").write_text(CLEAN, encoding, newline=newline)
    assert read_config(tmp_path / "c.yaml").arguments == yaml.safe_load(CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "must hold a mapping"),
        (CLEAN.encode() + b"cache: {}", "line 6 .* 'cache' is given twice"),
        (b"models:\n\t- a", "line 2 is not valid YAML"),
        (b"# caf\xe9", "not text in UTF-8"),
        (b"applications: []", "one application with `import_path"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, content, message):
    (tmp_path / "c.yaml").write_bytes(content)
    with pytest.raises(SetupError, match=message):
        read_config(tmp_path / "c.yaml")
