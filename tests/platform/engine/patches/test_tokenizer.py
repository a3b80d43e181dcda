from contextvars import ContextVar


async def test_vllms_renderer_uses_the_given_function_in_the_requests_context_unless_it_truncates(renderer):
    from vllm.renderers.params import TokenizeParams

    from kvgrid.engine.patches.tokenizer import plain_tokenizer, tokenise_with

    async def token_ids(**options):
        prompt = await renderer.tokenize_prompt_async({"prompt": " the of"}, TokenizeParams(64, **options))
        return prompt["prompt_token_ids"]

    by_vllm = await token_ids()
    assert plain_tokenizer(renderer).encode(" the of", add_special_tokens=False).ids == by_vllm
    given = ContextVar("given")
    tokenise_with(renderer, lambda text: given.get())
    given.set([1, 2, 3])
    assert await token_ids() == [1, 2, 3]
    assert await token_ids(truncate_prompt_tokens=2) == by_vllm
