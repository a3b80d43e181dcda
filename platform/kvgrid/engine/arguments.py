"""Parses a model's flags with vLLM's own parser, the same way for gateway and replica."""

from argparse import Namespace
from functools import cached_property
from typing import NoReturn

from pydantic import ValidationError
from vllm import AsyncEngineArgs
from vllm.config import CacheConfig, ModelConfig
from vllm.entrypoints.common.cli_args import init_parser_plugin, make_arg_parser, validate_parsed_serve_args
from vllm.transformers_utils.config import maybe_override_with_speculators
from vllm.transformers_utils.utils import is_cloud_storage
from vllm.utils.argparse_utils import FlexibleArgumentParser

from kvgrid.config.flag_names import flag_name
from kvgrid.config.settings import ModelSettings
from kvgrid_cache.types.errors import SetupError

REJECTION = "vLLM rejects the engine arguments: "
NEEDS_GPU = ("enable_sleep_mode", "enable_cumem_allocator", "checkpoint_prepare_on_startup")
"""The arguments that a process with no GPU must turn off before it resolves a model."""
_NO_HOST = "none, unless engine_args.allowed_media_domains names some"
"""vLLM takes an empty list to allow every host. This one shows in its refusal."""
_STAND_IN = "MODEL"
"""It takes the place of the model in `vllm serve MODEL`. Otherwise a stray value would silently take it."""


class _Parser(FlexibleArgumentParser):
    """Raises an error where argparse would print one and exit the process."""

    def error(self, message: str) -> NoReturn:
        raise SetupError(REJECTION + message)


class FlagParser:
    """The parser of `vllm serve`. Its methods raise `SetupError` for flags that vLLM rejects."""

    def __init__(self) -> None:
        self._parser = make_arg_parser(_Parser())
        # An action's own `option_strings` lack the names that vLLM hides from its help, such as --no-enable-lora.
        actions = self._parser._option_string_actions
        self.names: list[str] = list(actions)
        self._switches = {name for name, action in actions.items() if action.nargs == 0}

    @cached_property
    def defaults(self) -> Namespace:
        return self.parse_flags([])

    def knows(self, name: str) -> bool:
        """Whether `name` is a flag's full name. One with a single dash may have its value attached, as -O3 has."""
        return name in self.names or not name.startswith("--") or _is_needless_negation(name, self._switches)

    def parse_flags(self, flags: list[str]) -> Namespace:
        """It does not check the flags against each other."""
        needed: list[str] = []
        for flag in flags:
            if _is_needless_negation(flag, self._switches):
                switch = flag.replace("--no-", "--", 1)
                needed = [earlier for earlier in needed if flag_name(earlier) != switch]
            else:
                needed.append(flag)
        try:
            arguments: Namespace = self._parser.parse_args([_STAND_IN, *needed])
        except IndexError:
            self._parser.error(f"{needed[-1]} needs a value")
        arguments.model_tag = None
        return arguments

    def parse_model(self, settings: ModelSettings) -> Namespace:
        arguments = self.parse_flags(settings.engine_args)
        arguments.model = settings.model
        arguments.prefix_caching_hash_algo = "sha256_cbor"
        arguments.enable_prompt_tokens_details = True
        try:
            validate_parsed_serve_args(arguments)
        except (TypeError, ValueError) as error:
            self._parser.error(str(error))
        init_parser_plugin(arguments)
        if settings.alias:
            arguments.served_model_name = settings.names
        if settings.gpu_fraction is not None and arguments.gpu_memory_utilization is None:
            # Ray only counts the fractions. vLLM's default would take nearly the whole GPU.
            arguments.gpu_memory_utilization = settings.gpu_fraction * CacheConfig.DEFAULT_GPU_MEMORY_UTILIZATION
        arguments.allowed_media_domains = arguments.allowed_media_domains or [_NO_HOST]
        return arguments


def parse_arguments(settings: ModelSettings) -> Namespace:
    return FlagParser().parse_model(settings)


def use_own_workers(arguments: AsyncEngineArgs, settings: ModelSettings) -> None:
    """Serve has given the replica all its GPUs, so vLLM must not ask Ray for more."""
    if arguments.distributed_executor_backend is None and settings.flags.gpus > 1:
        arguments.distributed_executor_backend = "mp"


def resolve_model(arguments: AsyncEngineArgs) -> ModelConfig:
    """The config of the model that an engine with these arguments serves. It may download that model's small files.

    A checkpoint in the speculators format is a drafter that names its target. As vLLM does when it makes an engine's
    config, this changes `arguments` to serve that target with that drafter.
    """
    if is_cloud_storage(arguments.model):
        try:
            return arguments.create_model_config()
        except ValidationError:  # vLLM has read the model's files, and objects to them or to a flag
            raise
        except Exception as error:  # each store's client has errors of its own, whose text may hold a signed URL
            raise SetupError(
                f"vLLM cannot read {arguments.model} ({type(error).__name__}). "
                "Check the address, the store's endpoint and this node's credentials."
            ) from None
    arguments.model, arguments.tokenizer, arguments.speculative_config = maybe_override_with_speculators(
        model=arguments.model,
        tokenizer=arguments.tokenizer,
        revision=arguments.revision,
        trust_remote_code=arguments.trust_remote_code,
        vllm_speculative_config=arguments.speculative_config,
        hf_token=arguments.hf_token,
    )
    return arguments.create_model_config()


def _is_needless_negation(flag: str, switches: set[str]) -> bool:
    """`key: false` in a config becomes --no-key. A switch that is off by default may not have that form."""
    if flag in switches or not flag.startswith("--no-"):
        return False
    return flag.replace("--no-", "--", 1) in switches
