"""Tells which of vLLM's flags a user means, in any spelling that vLLM accepts, without importing vLLM."""

import re

from kvgrid.config.unsupported_flags import CONNECTORS, REFUSED, REFUSED_WITH_NODES, WITHOUT_EFFECT

_SHORT_NAMES = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpa": "--data-parallel-address",
    "-dpb": "--data-parallel-backend",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-asc": "--api-server-count",
    "-h": "--help",
}
_OTHERS_THAT_KVGRID_READS = (
    "--served-model-name",
    "--distributed-executor-backend",
    "--revision",
    "--download-dir",
    "--load-format",
    "--lora-modules",
    "--hf-token",
    "--disable-cumem-allocator",
    "--no-enable-cumem-allocator",
)
_LONG_NAMES = (
    *_SHORT_NAMES.values(),
    *_OTHERS_THAT_KVGRID_READS,
    *REFUSED,
    *REFUSED_WITH_NODES,
    *CONNECTORS,
    *WITHOUT_EFFECT,
)
_FULL_NAMES = _SHORT_NAMES | {name: name for name in _LONG_NAMES}


def is_flag(word: str) -> bool:
    """Any other word is a value."""
    return re.match(r"--?[A-Za-z]", word) is not None


def spelled_out(word: str) -> str:
    """Turns `-tp=2`, `--tensor_parallel_size=2` and `--tensor-par=2` into `--tensor-parallel-size=2`.

    It completes only the names that matter to kvgrid. If a name is also the start of another, vLLM refuses it later.
    """
    if not is_flag(word):
        return word
    if word[:2] in _SHORT_NAMES and word[2:3] not in ("", "="):  # as in -n2
        return f"{_SHORT_NAMES[word[:2]]}={word[2:]}"
    given = _before_member_and_value(word)
    name = given.replace("_", "-")
    completions = [known for known in _FULL_NAMES if known.startswith(name)]
    if len(completions) == 1:
        name = completions[0]
    return _FULL_NAMES.get(name, name) + word.removeprefix(given)


def flag_name(flag: str) -> str:
    """The name in `spelled_out(flag)`."""
    return _before_member_and_value(spelled_out(flag))


def _before_member_and_value(flag: str) -> str:
    """vLLM takes one member of a JSON flag as `--flag.member=value`."""
    return flag.partition("=")[0].partition(".")[0]


def flag_groups(flags: list[str]) -> dict[str, list[str]]:
    """Each flag with its values, by `flag_name`. Values before the first flag come under the empty name."""
    groups: dict[str, list[str]] = {}
    name = ""
    for flag in flags:
        if is_flag(flag):
            name = flag_name(flag)
        groups.setdefault(name, []).append(flag)
    return groups
