"""The NVMe tier: one slot file and one manifest per directory."""
