"""One model of this cluster has only `engine_args: {config: FILE}`."""

import pytest

from tests.e2e.families.conftest import COMMON_ARGS

pytestmark = pytest.mark.e2e


def test_the_engine_has_the_name_and_the_length_that_vllms_config_file_gives(grid):
    answer = grid.post("/tokenize", {"model": "sliding_window", "prompt": "Hello"})
    assert answer["max_model_len"] == COMMON_ARGS["max_model_len"]
