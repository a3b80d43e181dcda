"""What all parts of the cache share: keys, chunks, KV groups, the engines' protocol and errors."""
