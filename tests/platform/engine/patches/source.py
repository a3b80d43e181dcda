"""Reads vLLM's code, for the hooks whose callers cannot run without a model or a GPU."""

import ast
import inspect
import textwrap
from pathlib import Path


def calls_in(function):
    """The expressions that a function calls, such as `self.step`, in the order in which they stand."""
    return _calls(ast.parse(textwrap.dedent(inspect.getsource(function))))


def calls_in_method(module, class_name, method):
    """The same for a module of vLLM's that this process must not import."""
    import vllm

    path = Path(vllm.__file__).parent.parent / f"{module.replace('.', '/')}.py"
    return _calls(_child(_child(ast.parse(path.read_text()), class_name), method))


def _child(node, name):
    (child,) = [child for child in node.body if getattr(child, "name", None) == name]
    return child


def _calls(tree):
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return [ast.unparse(call.func) for call in sorted(calls, key=lambda call: call.lineno)]
