"""Refuses a text that is far longer than the context, without tokenising all of it.

vLLM tokenises a text whole unless it is too long even if each token were the vocabulary's longest. That bound is over
20 times what real text needs, and a tokenizer takes several hundred bytes of memory for each token.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

from vllm.renderers.base import BaseRenderer
from vllm.renderers.params import TokenizeParams

_MAX_USUAL_BYTES_PER_TOKEN = 6
"""A text that would fit at this rate is tokenised at once. That costs little more than a full context does."""
_SLICE_CHARACTERS = 16_384
_TOKENS_PER_CUT = 64
"""Cutting a text within a word or a special token adds fewer tokens than this."""


def refuse_long_texts_early(renderer: BaseRenderer) -> None:
    """The error is the one that vLLM would raise once it had tokenised the text."""
    tokenise = renderer.tokenize_prompts
    tokenise_async = renderer.tokenize_prompts_async

    def check(texts: list[str], params: TokenizeParams) -> None:
        for text in texts:
            params._text_len_check(renderer.tokenizer, text)
            if _has_more_tokens(renderer, text, params.max_input_tokens):
                params._token_len_check(None, range(params.max_input_tokens + 1))

    def checked(prompts: Sequence[Any], params: TokenizeParams) -> object:
        check(_suspect_texts(renderer, prompts, params), params)
        return tokenise(prompts, params)

    async def checked_async(prompts: Sequence[Any], params: TokenizeParams) -> object:
        if texts := _suspect_texts(renderer, prompts, params):
            await asyncio.get_running_loop().run_in_executor(renderer._executor, check, texts, params)
        return await tokenise_async(prompts, params)

    if renderer.tokenizer is not None:
        renderer.tokenize_prompts = checked
        renderer.tokenize_prompts_async = checked_async


def _suspect_texts(renderer: BaseRenderer, prompts: Sequence[Any], params: TokenizeParams) -> list[str]:
    if params.max_input_tokens is None or params.truncate_prompt_tokens is not None or params.do_lower_case:
        return []
    usual_tokens = min(params.max_input_tokens, renderer.model_config.max_model_len)  # counting allows more
    usual_bytes = usual_tokens * _MAX_USUAL_BYTES_PER_TOKEN
    texts = [prompt.get("prompt") for prompt in prompts if "prompt_token_ids" not in prompt]
    return [text for text in texts if isinstance(text, str) and _has_more_bytes(text, usual_bytes)]


def _has_more_bytes(text: str, limit: int) -> bool:
    if len(text) > limit or text.isascii():
        return len(text) > limit
    return len(text.encode(errors="replace")) > limit


def _has_more_tokens(renderer: BaseRenderer, text: str, limit: int) -> bool:
    """True only if that is certain. It stops counting at the limit."""
    tokens = 0
    for start in range(0, len(text), _SLICE_CHARACTERS):
        piece = text[start : start + _SLICE_CHARACTERS]
        tokens += len(renderer.tokenizer.encode(piece, add_special_tokens=False)) - _TOKENS_PER_CUT
        if tokens > limit:
            return True
    return False
