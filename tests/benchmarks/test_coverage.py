"""A benchmark that no test runs stops working unnoticed."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MODULES = [path.stem for path in ROOT.glob("benchmarks/*.py") if "__main__" in path.read_text()]
PACKAGES = [path.parent.name for path in ROOT.glob("benchmarks/*/__main__.py")]
BENCHMARKS = sorted(MODULES + PACKAGES)
TESTED = {
    name
    for path in ROOT.glob("tests/**/test_*.py")
    for name in re.findall(r"^(?:async )?def test_benchmark_(\w+)\(", path.read_text(), re.MULTILINE)
}


def test_the_benchmarks_are_found():
    assert "routing" in BENCHMARKS


@pytest.mark.parametrize("name", BENCHMARKS)
def test_each_benchmark_has_a_tiny_run(name):
    assert name in TESTED, f"add a test named test_benchmark_{name}, which runs it and checks its results"
