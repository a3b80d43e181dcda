"""The /cache routes: the status, the live page and cache control."""
