"""Makes vLLM's renderer tokenise by pieces, wherever that is known to give the same ids."""

import asyncio
from contextvars import ContextVar
from functools import partial
from typing import Any

from tokenizers import Tokenizer
from transformers import TokenizersBackend
from vllm.renderers.hf import BaseHfRenderer

from kvgrid.engine.render.piece_tokenizer import PieceTokenizer
from kvgrid.engine.token_cache import Memo

current_memo: ContextVar[Memo] = ContextVar("kvgrid_memo")


def tokenise_by_pieces(renderer: Any) -> bool:
    """Says whether this renderer allows it."""
    tokenizer, whole = renderer.tokenizer, renderer._tokenize_text_prompt_async
    if not _is_standard(renderer) or (pieces := PieceTokenizer.of(tokenizer.backend_tokenizer)) is None:
        return False
    adds_tokens = bool(tokenizer.num_special_tokens_to_add())

    async def tokenise(prompt: Any, params: Any) -> tuple[Any, bool]:
        changed = params.truncate_prompt_tokens is not None or (params.add_special_tokens and adds_tokens)
        if not (changed or params.return_token_offsets):
            encode = partial(pieces.encode, prompt["prompt"], current_memo.get())
            ids = await asyncio.get_running_loop().run_in_executor(renderer._executor, encode)
            return renderer._build_tokens_prompt(ids, prompt), False
        result: tuple[Any, bool] = await whole(prompt, params)
        return result

    renderer._tokenize_text_prompt_async = tokenise
    return True


def _is_standard(renderer: Any) -> bool:
    """Whether the text goes to the Rust tokenizer untouched."""
    tokenizer, steps = renderer.tokenizer, ("_tokenize_prompt", "_tokenize_text_prompt")
    if not isinstance(tokenizer, TokenizersBackend) or type(tokenizer.backend_tokenizer) is not Tokenizer:
        return False
    subclasses = [cls for cls in type(tokenizer).__mro__ if cls not in TokenizersBackend.__mro__]
    added = {name for cls in subclasses if cls.__module__ != "vllm.tokenizers.hf" for name in vars(cls)}
    if tokenizer.split_special_tokens or added & {"__call__", "_encode_plus", "_switch_to_input_mode"}:
        return False
    return all(getattr(type(renderer), step) is getattr(BaseHfRenderer, step) for step in steps)
