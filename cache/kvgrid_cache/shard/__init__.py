"""The Ray actor that owns one node's tiers, and answers that node's engines and the other shards."""
