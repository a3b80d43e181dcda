"""Reads the folder of a release."""

import json
import tarfile
import time
from pathlib import Path

ROOT = Path(__file__).parent
RELEASES = sorted(path.parent.name for path in ROOT.glob("*/keys.json"))
_DAY_S = 86_400


def recorded(release, name):
    return json.loads((ROOT / release / f"{name}.json").read_text())


def unpack_cache(release, directory):
    """A pin lasts a year at most, so this moves the end of each pin to tomorrow. It changes nothing else."""
    with tarfile.open(ROOT / release / "cache.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    pins_file = directory / "pins-1.json"
    pins = json.loads(pins_file.read_text())
    for pin in pins.values():
        pin["until"] = time.time() + _DAY_S
    pins_file.write_text(json.dumps(pins))
    return directory
