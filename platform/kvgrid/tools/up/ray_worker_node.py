"""Runs `ray start` for a further node on loopback."""

from ray.scripts import scripts

from kvgrid.cluster.ray_compat import allow_second_node_on_loopback

if __name__ == "__main__":
    allow_second_node_on_loopback()
    scripts.main()
