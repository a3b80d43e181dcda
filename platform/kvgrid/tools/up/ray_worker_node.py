"""`ray start` for a further node on loopback.

The setting that keeps Ray on loopback also makes its command line refuse a second node. This lifts that check alone.
"""

from types import SimpleNamespace

from ray.scripts import scripts

if __name__ == "__main__":
    scripts.ray_constants = SimpleNamespace(**vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
    scripts.main()
