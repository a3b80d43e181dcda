"""Chooses a replica for each request. Internal to kvgrid."""
