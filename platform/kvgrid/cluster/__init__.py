"""The Ray cluster around the deployments: its nodes, its proxy, and the supervisor of its shards."""
