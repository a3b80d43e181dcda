import pytest


async def test_a_text_far_beyond_the_context_gets_vllms_error_before_most_of_it_is_tokenised(renderer, monkeypatch):
    from vllm.exceptions import VLLMValidationError
    from vllm.renderers.params import TokenizeParams

    from kvgrid.engine.patches.long_prompts import refuse_long_texts_early

    async def outcome(text, **options):
        try:
            (prompt,) = await renderer.tokenize_prompts_async([{"prompt": text}], TokenizeParams(5000, **options))
        except VLLMValidationError as error:
            return str(error)
        return prompt["prompt_token_ids"]

    monkeypatch.setattr(type(renderer.tokenizer), "max_chars_per_token", 128)
    too_long = "of " * 30_000
    full = ("of" + " " * 20) * 5000
    by_vllm = [await outcome(too_long), await outcome(full), await outcome(too_long, truncate_prompt_tokens=3)]
    refuse_long_texts_early(renderer)
    assert [await outcome(too_long), await outcome(full), await outcome(too_long, truncate_prompt_tokens=3)] == by_vllm
    assert len(by_vllm[1]) == 5000

    monkeypatch.setattr(renderer, "_tokenize_prompt", None)  # it tokenises a whole text
    assert "at least 5001 input tokens" in await outcome(too_long)
    assert "at least 5001 input tokens" in await outcome("of " * 6000)  # as in counting, the limit exceeds the context
    with pytest.raises(VLLMValidationError, match="at least 5001 input tokens"):
        renderer.tokenize_prompts([{"prompt": too_long}], TokenizeParams(5000))
