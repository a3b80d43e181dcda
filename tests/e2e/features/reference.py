"""What Transformers computes for a model, which shares no kernel with vLLM."""

import pytest

from tests.model_features import KEY_SCALE, VALUE_SCALE


def load_reference(directory, fp8=False):
    import torch
    from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    def rounded(tensor, scale):
        return (tensor / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale

    def fp8_attention(module, query, key, value, *others, **options):
        key = rounded(key, KEY_SCALE)
        value = rounded(value, VALUE_SCALE)
        return sdpa_attention_forward(module, query, key, value, *others, **options)

    AttentionInterface.register("fp8", fp8_attention)
    config = AutoConfig.from_pretrained(directory, attn_implementation="fp8" if fp8 else "sdpa")
    if fp8:
        del config.quantization_config  # `fp8_attention` does all that it asks for
    model = AutoModelForCausalLM.from_pretrained(directory, config=config, dtype=torch.float32)
    return model.requires_grad_(False)


def assert_greedy(choice, prompt, reference, tolerance=1e-3):
    """The choice must have the reference's likeliest tokens, with its logprobs."""
    import torch

    generated = choice["token_ids"]
    logits = reference(torch.tensor([prompt + generated[:-1]]), logits_to_keep=len(generated)).logits[0]
    logprobs, likeliest = logits.log_softmax(-1).max(-1)
    assert generated == likeliest.tolist()
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(logprobs.tolist(), abs=tolerance)
