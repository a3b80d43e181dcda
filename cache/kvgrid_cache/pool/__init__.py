"""Joins the shards of all nodes into one cache: where chunks belong, and how they travel."""
