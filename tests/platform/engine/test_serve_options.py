"""Walks all options of `vllm serve`, and compares what kvgrid makes of each with what vLLM's own command does."""

import dataclasses
import json
import uuid
from collections import Counter

import pytest
import yaml

from kvgrid.config.flag_names import flag_name
from kvgrid.config.settings import ModelSettings, Settings
from kvgrid.config.unsupported_flags import CONNECTORS, OVERRIDDEN, REFUSED, REFUSED_WITH_NODES, WITHOUT_EFFECT
from kvgrid_cache.types.errors import SetupError

MODEL = "org/model"
REJECTED = "rejected"
VALUES = [2, 0.5, "4k", "text", "None", {}, {"a_b": 1}, '{"a_b": 1}', ["a=/a", "b=/b"], [1, 2], [], True, False, None]
"""One of each kind that YAML has."""
WORKING_IN_THE_FRONT_END = {
    *("lora_modules", "chat_template", "chat_template_content_format", "default_chat_template_kwargs", "cohere_format"),
    *("trust_request_chat_template", "trust_request_mm_kwargs", "max_tokenize_tokens", "response_role"),
    *("reasoning_effort_map", "anthropic_disabled_thinking_effort", "return_tokens_as_token_ids"),
    *("enable_auto_tool_choice", "exclude_tools_when_tool_choice_none", "tool_call_parser", "tool_parser_plugin"),
    *("tool_strict_level", "tool_server", "enable_force_include_usage", "enable_per_request_metrics"),
    *("max_log_len", "enable_log_outputs", "enable_log_deltas", "log_error_stack", "enable_request_id_headers"),
    *("allow_credentials", "allowed_origins", "allowed_methods", "allowed_headers", "middleware"),
    *("sse_keep_alive_interval", "fingerprint_mode", "fingerprint_value"),
}
"""The front end's options that work, because each replica runs vLLM's own application."""


class Serve:
    """The parser that the `vllm` command builds."""

    def __init__(self):
        from vllm.entrypoints.cli.serve import ServeSubcommand
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        class Parser(FlexibleArgumentParser):
            def error(self, message):
                raise ValueError(message)

        self.command = Parser()
        self.parser = ServeSubcommand().subparser_init(self.command.add_subparsers())
        self.defaults = self.arguments([])
        self.actions = dict(self.parser._option_string_actions)
        """By every name of theirs."""
        self.options = {self.name_of(action): action for action in self.actions.values()}
        del self.options["--help"], self.options["--config"]

    @staticmethod
    def name_of(action):
        return next(name for name in action.option_strings if name.startswith("--"))

    def arguments(self, flags):
        return self.command.parse_args(["serve", MODEL, *flags])

    def meaning(self, flags):
        try:
            return changes(self.arguments(flags), self.defaults)
        except (ValueError, TypeError, AssertionError):
            return REJECTED

    def fitting_value(self, name):
        """One that vLLM accepts, and that is not the default if there is such a one."""
        action = self.actions[name]
        if action.nargs == 0:
            return True
        accepted = []
        for value in [*(action.choices or ()), 2, "a=/a", {}, '["a"]', {"s3_allowed_uri_prefix": "s3://a/b"}]:
            meaning = self.meaning([name, as_text(value)])
            if meaning == REJECTED:
                continue
            if meaning:
                return value
            accepted.append(value)
        assert accepted, f"this test knows no value for {name}"
        return accepted[0]


def as_text(value):
    return json.dumps(value) if isinstance(value, dict) else str(value)


def changes(arguments, defaults):
    given = vars(defaults)
    return {
        key: value
        for key, value in vars(arguments).items()
        if key not in given or (value is not given[key] and value != given[key])
    }


@pytest.fixture(scope="module")
def serve(portable_cpu):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(uuid, "uuid4", lambda: uuid.UUID(int=0))  # a connector's config has a random id
        yield Serve()


@pytest.fixture(scope="module")
def parser(portable_cpu):
    from kvgrid.engine.arguments import FlagParser

    return FlagParser()


@pytest.fixture(scope="module")
def meaning(parser):
    """What an engine is given for these `engine_args`. It also checks kvgrid's own reading of them."""

    def meaning(engine_args):
        try:
            model = ModelSettings.parse({"model": MODEL, "engine_args": engine_args})
            arguments = parser.parse_flags(model.engine_args)
        except (SetupError, ValueError, TypeError, AssertionError):
            return REJECTED
        check_own_reading(model, arguments)
        return changes(arguments, parser.defaults)

    return meaning


def check_own_reading(model, arguments):
    ours = dataclasses.asdict(model.flags)
    ours["nnodes"] = ours["nnodes"] or 1
    del ours["lora_modules"]
    theirs = {key: getattr(arguments, key) for key in ours}
    ours["data_parallel_backend"] = ours["data_parallel_backend"] or "mp"
    if theirs["hf_token"] is True:  # the token of the last login
        theirs["hf_token"] = None
    assert ours == theirs, model.engine_args
    assert model.names == list(dict.fromkeys(arguments.served_model_name or [MODEL]))
    assert model.flags.adapter_names == [module.name for module in arguments.lora_modules or ()]


def said_at_start(flags):
    """kvgrid's refusal or its warnings."""
    try:
        return " ".join(Settings.parse({"models": [{"model": MODEL, "engine_args": flags}]}).warnings)
    except SetupError as error:
        return str(error)


def beside(name):
    """The flags without which kvgrid would rightly refuse this one."""
    return ["-dp", "2"] if name == "--nnodes" else []


def test_every_option_means_the_same_in_engine_args_in_a_file_and_as_a_flag(serve, meaning, tmp_path):
    file = tmp_path / "vllm.yaml"
    assert len(serve.options) > 300
    for name in serve.options.keys() - REFUSED.keys():
        value = serve.fitting_value(name)
        words = [] if value is True else [as_text(value)]
        expected = serve.meaning([name, *words, *beside(name)])
        key = name.removeprefix("--").replace("-", "_")
        mapping = {key: value} | ({"data_parallel_size": 2} if beside(name) else {})
        file.write_text(yaml.safe_dump(mapping))
        assert expected != REJECTED
        assert meaning(mapping) == expected, name
        assert meaning([f"--{key}", *words, *beside(name)]) == expected, name
        from_file = ModelSettings(model=MODEL, engine_args=["--config", str(file)])
        assert sorted(from_file.engine_args) == sorted(ModelSettings(model=MODEL, engine_args=mapping).engine_args)


@pytest.mark.parametrize("walk", ["one option of each type", pytest.param("all", marks=pytest.mark.long)])
def test_every_kind_of_yaml_value_means_what_it_does_in_vllms_file(serve, meaning, tmp_path, walk):
    """kvgrid accepts more in two cases, which the next tests have: null, and a list for a flag with one value."""
    options = {name: action for name, action in serve.options.items() if name not in REFUSED and not beside(name)}
    if walk != "all":
        by_type = {
            (type(each), each.nargs, getattr(each.type, "__name__", None)): name for name, each in options.items()
        }
        options = {name: options[name] for name in by_type.values()}
    file = tmp_path / "vllm.yaml"
    for name, action in options.items():
        for value in VALUES:
            is_one_value = action.nargs is None and isinstance(value, list) and value
            if value is None or is_one_value or (name, value) == ("--served-model-name", "None"):
                continue
            mapping = {name.removeprefix("--"): value}
            file.write_text(yaml.safe_dump(mapping))
            expected = serve.meaning(serve.parser.load_config_file(str(file)))
            is_dropped_silently = value is False and action.nargs != 0
            assert meaning(mapping) in (expected, REJECTED if is_dropped_silently else expected), mapping


def test_null_is_none_where_vllm_takes_it_so_and_otherwise_the_default(serve, meaning):
    nulls = dict.fromkeys(serve.options)
    expected = {}
    for name, action in serve.options.items():
        if action.nargs is None and action.default is not None:
            theirs = serve.meaning([name, "None"])
            expected |= theirs if theirs == {action.dest: None} else {}
    assert expected and meaning(nulls) == expected


@pytest.mark.parametrize(
    ("engine_args", "flags"),
    [
        ({"enable_prefix_caching": False}, "--no-enable-prefix-caching"),
        ({"allowed_origins": ["a", "b"]}, '--allowed-origins ["a","b"]'),
        ({"allowed_methods": ["GET"]}, '--allowed-methods ["GET"]'),
        ({"allowed_headers": ['["a"]']}, '--allowed-headers ["a"]'),
        ({"middleware": ["a.b", "c.d"]}, "--middleware a.b --middleware c.d"),
        ({"lora_modules": [{"name": "a", "path": "/a"}]}, "--lora-modules a=/a"),
        ({"hf_overrides.rope_theta": 5, "hf_overrides.a_b": False}, '--hf-overrides {"rope_theta":5,"a_b":false}'),
        ({"hf_overrides.a": [1, 2], "hf_overrides.b.c_d": None}, '--hf-overrides {"a":[1,2],"b":{"c_d":null}}'),
        ({"hf_overrides.a+": ["x", "y"], "hf_overrides.b": "4k"}, "--hf-overrides.a+ x,y --hf-overrides.b 4k"),
        (["--disable-log-stats", "--no-disable-log-stats"], ""),
    ],
)
def test_yaml_that_vllms_file_cannot_express_means_the_flags_that_it_stands_for(serve, meaning, engine_args, flags):
    assert meaning(engine_args) == serve.meaning(flags.split()) != REJECTED


@pytest.mark.parametrize(
    "flags",
    [
        "-tp 2 -pp=3 -pcp 2 -dp 2 -n2 -dpb mp -O3 -ep",
        "-t 2 --pipeline_par=2 --prefill-con 2 --nnod 2",
        "-tp 2 --tensor_parallel_size 4 --served-model-name a b --served-model c d",
        "--served_model_name=a_b --revis None --download-dir= --load-f dummy --hf-tok x",
        '--lora-mod a=/a {"name":"b","path":"/b"} --hf-token --max-model-len 4K --tokenizer a/b',
        "--enable-prefix-caching --disable-prefix-caching --no-enforce-eager",
        "-cc.mode=0 --compilation_config.custom_ops+ all --hf-overrides.a_b -1",
    ],
)
def test_short_forms_abbreviations_and_repeats_mean_the_same(serve, meaning, flags):
    assert meaning(flags.split()) == serve.meaning(flags.split()) != REJECTED


@pytest.mark.parametrize(
    "flags",
    [["--enable-prefix-caching", "false"], ["--seed=1", "--max-model-len 8"], ["--tensor-parallel-size", "2", "2"]],
)
def test_a_stray_value_is_refused_as_vllm_refuses_it(serve, meaning, flags):
    assert meaning(flags) == serve.meaning(flags) == REJECTED


def test_a_member_without_its_value_is_named(parser):
    with pytest.raises(SetupError, match=r"--hf-overrides\.a needs a value"):
        parser.parse_model(ModelSettings(model=MODEL, engine_args=["--hf-overrides.a"]))


def test_flags_override_the_file_and_members_are_merged_as_in_vllm(serve, meaning, tmp_path):
    file = tmp_path / "vllm.yaml"
    file.write_text("tensor-parallel-size: 4\nserved_model_name: [a, b]\nmiddleware: a.b\nhf-overrides.a_b: 1")
    flags = ["-tp", "2", "--config", str(file), "--middleware", "c.d", "--hf-overrides.c", "2"]
    assert meaning(flags) == serve.meaning(flags) != REJECTED


def test_kvgrid_knows_each_name_that_matters_to_it_by_every_abbreviation(serve):
    read = {f"--{field.name.replace('_', '-')}" for field in dataclasses.fields(ModelSettings(model=MODEL).flags)}
    matter = {*read, *REFUSED, *REFUSED_WITH_NODES, *CONNECTORS, *WITHOUT_EFFECT}
    assert matter <= serve.actions.keys()
    starts = {name: [name[:end] for end in range(2, len(name))] for name in serve.actions}
    uses = Counter(start for each in starts.values() for start in each)
    for name, action in serve.actions.items():
        full_name = name if name.startswith("--") else serve.name_of(action)
        abbreviations = [start for start in starts[name] if uses[start] == 1 and start not in serve.actions]
        for spelling in (name, name[:2] + name[2:].replace("-", "_"), *abbreviations[:1], *abbreviations[-1:]):
            found = flag_name(f"{spelling}=1")
            assert found == full_name or {found, full_name}.isdisjoint(matter), spelling


def test_every_option_works_or_is_named_at_start(serve):
    """A new option of vLLM's front end fails here, until it is listed as one or the other."""
    from vllm import AsyncEngineArgs

    working = WORKING_IN_THE_FRONT_END | {field.name for field in dataclasses.fields(AsyncEngineArgs)}
    for name, action in serve.actions.items():
        if flag_name(name) in REFUSED:
            assert f"{flag_name(name)} cannot be passed" in said_at_start([name, "1"])
            continue
        if action.dest in (*working, "config"):
            continue
        value = serve.fitting_value(name)
        flags = [name] if value is True else [name, as_text(value)]
        is_as_in_kvgrid = serve.meaning(flags) == {}
        if action.dest == "enable_prompt_tokens_details":  # kvgrid turns it on
            is_as_in_kvgrid = not is_as_in_kvgrid
        assert is_as_in_kvgrid or flag_name(name) in said_at_start(flags), name


def test_a_refused_flag_is_refused_in_a_file_too_unless_kvgrid_sets_it(tmp_path):
    file = tmp_path / "vllm.yaml"
    for name in REFUSED:
        file.write_text(f"{name.removeprefix('--')}: hunter2")
        if name in OVERRIDDEN:
            with pytest.warns(UserWarning, match=f"{name.removeprefix('--')} has no effect"):
                assert said_at_start(["--config", str(file)]) == ""
        else:
            refusal = said_at_start(["--config", str(file)])
            assert f"{name} cannot be passed" in refusal and "hunter2" not in refusal


def test_an_engine_differs_from_vllm_serve_only_in_what_kvgrid_sets(serve, parser):
    flags = ["--max-model-len=4k", "--tokenizer=a/b"]
    ours = parser.parse_model(ModelSettings(model=MODEL, engine_args=flags))
    own = {"model", "model_tag", "prefix_caching_hash_algo", "enable_prompt_tokens_details", "allowed_media_domains"}
    assert changes(ours, serve.arguments(flags)).keys() == own
    assert ours.model == MODEL


def test_kvgrid_counts_the_gpus_that_vllm_uses(portable_cpu):
    from vllm.config import ParallelConfig

    sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": 3, "prefill_context_parallel_size": 5}
    theirs = ParallelConfig(**sizes, distributed_executor_backend="mp")
    assert ModelSettings(model=MODEL, engine_args=sizes).flags.gpus == theirs.world_size_across_dp == 30
