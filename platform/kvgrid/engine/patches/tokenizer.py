"""Lets the gateway tokenise a rendered text in its own way, wherever that is known to give vLLM's ids."""

import asyncio
from collections.abc import Callable
from contextvars import copy_context

from tokenizers import Tokenizer
from transformers import TokenizersBackend
from vllm.inputs import TextPrompt
from vllm.renderers.base import BaseRenderer
from vllm.renderers.hf import BaseHfRenderer
from vllm.renderers.params import TokenizeParams

_RENDERER_STEPS = ("_tokenize_prompt", "_tokenize_text_prompt")
_TOKENIZER_STEPS = frozenset({"__call__", "_encode_plus", "_switch_to_input_mode"})
"""A subclass that overrides one of these steps may change the text before the Rust tokenizer sees it."""
_VLLM_WRAPPERS = "vllm.tokenizers.hf"
"""The module of vLLM's own subclasses, which leave the text as it is."""


def plain_tokenizer(renderer: BaseRenderer) -> Tokenizer | None:
    """The renderer's Rust tokenizer, if a text reaches it untouched."""
    tokenizer = renderer.tokenizer
    if not isinstance(tokenizer, TokenizersBackend) or type(tokenizer.backend_tokenizer) is not Tokenizer:
        return None
    if tokenizer.split_special_tokens:
        return None
    for cls in type(tokenizer).__mro__:
        is_models_own = cls not in TokenizersBackend.__mro__ and cls.__module__ != _VLLM_WRAPPERS
        if is_models_own and not _TOKENIZER_STEPS.isdisjoint(vars(cls)):
            return None
    for step in _RENDERER_STEPS:
        if getattr(type(renderer), step) is not getattr(BaseHfRenderer, step):
            return None
    return tokenizer.backend_tokenizer


def tokenise_with(renderer: BaseRenderer, encode: Callable[[str], list[int]]) -> None:
    """vLLM tokenises the whole text of every turn, and has no hook between its chat template and its tokenizer.

    `encode` must equal the `plain_tokenizer`'s `encode(text, add_special_tokens=False)`. It runs on the renderer's
    threads, in the request's context. A request that needs more than those ids is left to vLLM.
    """
    by_vllm = renderer._tokenize_text_prompt_async
    adds_tokens = bool(renderer.tokenizer.num_special_tokens_to_add())

    async def tokenise(prompt: TextPrompt, params: TokenizeParams) -> object:
        changes_ids = params.truncate_prompt_tokens is not None or (params.add_special_tokens and adds_tokens)
        if changes_ids or params.return_token_offsets:
            return await by_vllm(prompt, params)
        loop = asyncio.get_running_loop()
        token_ids = await loop.run_in_executor(renderer._executor, copy_context().run, encode, prompt["prompt"])
        is_truncated = False
        return renderer._build_tokens_prompt(token_ids, prompt), is_truncated

    renderer._tokenize_text_prompt_async = tokenise
