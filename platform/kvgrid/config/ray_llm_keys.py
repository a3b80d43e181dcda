"""What to tell a user who gives kvgrid a key of Ray Serve LLM's."""

CONVERT = "`kvgrid convert FILE` rewrites a whole Ray Serve LLM config"
APPLICATION_KEYS = ("llm_configs", "llm_config", "prefill_config", "decode_config")
"""The arguments of each of Ray Serve LLM's builders have one of these."""


def _hints(advice: dict[str, str]) -> dict[str, str]:
    return {key: f"that is Ray Serve LLM's, and {text} ({CONVERT})" for key, text in advice.items()}


TOP_LEVEL_HINTS = _hints(
    {
        "llm_configs": "kvgrid's is `models`",
        "llm_config": "kvgrid's is `models`",
        "prefill_config": "kvgrid's replicas, under `models`, both prefill and decode",
        "decode_config": "kvgrid's replicas, under `models`, both prefill and decode",
        "ingress_deployment_config": "kvgrid's count of ingress replicas is `gateways`",
        "ingress_cls_config": "kvgrid's gateway cannot be replaced",
        "model_loading_config": "kvgrid's models are a list under `models`",
    }
)
MODEL_HINTS = _hints(
    {
        "model_id": "the name that clients use is `alias` here, while `model` says where the weights are",
        "model_source": "kvgrid's is `model`",
        "model_loading_config": "its model_source is `model` here, and its model_id is `alias`",
        "tokenizer_source": "kvgrid's is `engine_args.tokenizer`",
        "engine_kwargs": "kvgrid's is `engine_args`",
        "deployment_config": "kvgrid has `replicas`, `autoscaling` and `max_ongoing_requests` beside `model`",
        "num_replicas": "kvgrid's is `replicas`",
        "autoscaling_config": "kvgrid's is `autoscaling`",
        "ray_actor_options": "kvgrid has `runtime_env`, `accelerator_type`, `gpu_fraction` and `node_selector`",
        "placement_group_config": "kvgrid has `gpu_fraction`, `node_selector` and `engine_args.nnodes`",
        "accelerator_config": "kvgrid's is `device`",
        "lora_config": "kvgrid lists its adapters in `engine_args.lora_modules`",
        "request_router_config": "kvgrid's is `routing`, at the top level",
        "max_queued_requests": "kvgrid's is `limits.queued_requests`, at the top level",
        "log_engine_metrics": "kvgrid exports them unless `engine_args.disable_log_stats` is set",
        "llm_engine": "kvgrid always runs vLLM",
        "server_cls": "kvgrid always runs vLLM",
        "callback_config": "kvgrid has no equivalent",
        "experimental_configs": "kvgrid has no equivalent",
    }
)
