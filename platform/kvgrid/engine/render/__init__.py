"""Turns a request into token ids in the gateway, with vLLM's own code."""
