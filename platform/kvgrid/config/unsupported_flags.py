"""The flags of `vllm serve` that kvgrid cannot honour, each with what to tell a user who gives it.

tests/platform/engine/test_serve_options.py fails if vLLM has an option that is neither honoured nor listed here.
"""

_HTTP_OPTIONS = "Serve listens, as http_options in the Serve config say"
_NO_ROUTE = "kvgrid does not expose the routes that it is for"

OVERRIDDEN = {
    "--model": "use the `model` key (--model before the --)",
    "--host": "set http_options in the Serve config",
    "--port": "set http_options in the Serve config (--port before the --)",
    "--prefix-caching-hash-algo": "cache keys need sha256_cbor",
}
"""kvgrid sets these itself."""

OTHER_SERVER = {
    "--ssl-keyfile": "Serve ends TLS; set http_options.ssl_keyfile in the Serve config",
    "--ssl-certfile": "Serve ends TLS; set http_options.ssl_certfile in the Serve config",
    "--uds": _HTTP_OPTIONS,
    "--grpc": "kvgrid serves HTTP only",
    "--grpc-port": "kvgrid serves HTTP only",
    "--headless": "kvgrid starts vLLM on each of the --nnodes itself",
    "--data-parallel-multi-port-external-lb": "kvgrid balances the ranks itself, behind one port",
    "--tokens-only": f"{_NO_ROUTE}; to do without a tokenizer, use --skip-tokenizer-init",
}
"""Each asks for a server that kvgrid is not. To start without it would mislead, as plain HTTP in place of TLS would."""

REFUSED = {
    **OVERRIDDEN,
    **OTHER_SERVER,
    "--api-key": "use the `api_key` key (--api-key before the --)",
    "--help": "run `vllm serve --help`",
}

REFUSED_WITH_NODES = dict.fromkeys(
    ("--node-rank", "--master-addr", "--data-parallel-address"),
    "with --nnodes, kvgrid starts vLLM on each node itself",
)

CONNECTORS = {
    "--kv-transfer-config": "kvgrid is the engine's KV connector",
    "--kv-offloading-size": "kvgrid is the engine's KV connector; size it with cache.dram",
}
"""These turn kvgrid's tiers off."""

WITHOUT_EFFECT = {
    "--api-server-count": "the `gateways` key sets how many processes take requests",
    "--root-path": "set the application's route_prefix, or http_options.root_path, in the Serve config",
    **dict.fromkeys(
        (
            "--ssl-ca-certs",
            "--ssl-cert-reqs",
            "--ssl-ciphers",
            "--enable-ssl-refresh",
            "--h11-max-incomplete-event-size",
            "--h11-max-header-count",
        ),
        _HTTP_OPTIONS,
    ),
    **dict.fromkeys(
        (
            "--uvicorn-log-level",
            "--disable-uvicorn-access-log",
            "--disable-access-log-for-endpoints",
        ),
        "kvgrid logs the requests itself",
    ),
    **dict.fromkeys(
        (
            "--headless-client-handshake-address",
            "--data-parallel-supervisor-port",
            "--dp-supervisor-probe-interval-s",
            "--dp-supervisor-probe-timeout-s",
            "--dp-supervisor-probe-failure-threshold",
        ),
        "kvgrid starts and watches the ranks itself",
    ),
    **dict.fromkeys(
        (
            "--enable-server-load-tracking",
            "--enable-tokenizer-info-endpoint",
            "--enable-scale-out",
            "--mm-tensor-refs-config",
            "--no-cohere-is-reasoning-model",
            "--disable-fastapi-docs",
            "--enable-offline-docs",
            "--disable-flash-late-interaction",
            "--no-enable-flash-late-interaction",
        ),
        _NO_ROUTE,
    ),
    **dict.fromkeys(
        ("--disable-prompt-tokens-details", "--no-enable-prompt-tokens-details"),
        "kvgrid always reports the cached tokens",
    ),
}
"""These get a warning, since a release has accepted them and nothing goes wrong without them."""
