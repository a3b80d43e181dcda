import inspect

from tests.platform.engine.patches.source import calls_in


def test_count_tokens_still_renders_through_the_media_cache(portable_cpu):
    from vllm.entrypoints.anthropic import api_router
    from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
    from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
    from vllm.renderers.online_renderer import OnlineRenderer

    assert "handler.count_tokens(request, raw_request)" in inspect.getsource(api_router)
    assert "self.render_chat_request" in calls_in(AnthropicServingMessages.count_tokens)
    assert "self.online_renderer.render_chat" in calls_in(OpenAIServingChat.render_chat_request)
    assert inspect.signature(OnlineRenderer.render_chat).parameters["skip_mm_cache"].default is False


def test_a_response_is_checked_and_rendered_as_its_count_is(portable_cpu):
    from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses

    assert "self._check_model" in calls_in(OpenAIServingResponses._create_responses)
    assert "self.online_renderer.render_responses" in calls_in(OpenAIServingResponses._render_resolved_response_inputs)
