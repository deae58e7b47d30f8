"""Package-wide conventions: argument order, use of private names, and lazy imports."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tlloc

PACKAGE = Path(tlloc.__file__).parent
FUNCTIONS = {
    name: function
    for module in (tlloc, tlloc.aggregate)
    for name in module.__all__
    if inspect.isfunction(function := getattr(module, name))
}
# Arguments that two functions both have come in this order.
ORDER = "units site percent n pooling statistic absolute tail seed protocol".split()
EDIT_ORDER = "fill keep_only scale add positions controls reference text seed protocol".split()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_arguments_have_the_same_names_and_order_everywhere(name):
    parameters = inspect.signature(FUNCTIONS[name]).parameters
    for order in (ORDER, EDIT_ORDER):
        assert [key for key in parameters if key in order] == [key for key in order if key in parameters]
    assert "percent" not in parameters or "n" in parameters
    assert all(parameters[key].kind == inspect.Parameter.KEYWORD_ONLY for key in {"seed", "protocol"} & set(parameters))
    if "model" in parameters and parameters["model"].default is inspect.Parameter.empty:
        assert next(iter(parameters)) == "model"


@pytest.mark.parametrize("name", ["ablate", "steer", "dose_curve"])
def test_cached_run_methods_have_the_parameters_of_the_functions(name):
    function, method = (inspect.signature(getattr(owner, name)).parameters for owner in (tlloc, tlloc.CachedRun))
    assert list(method.values())[1:] == list(function.values())[2:-1]


def iter_external_private_names(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "other", "super()"):
            yield from re.findall(r"^_[a-z]\w*", node.attr)
        elif isinstance(node, ast.ImportFrom):
            yield from (alias.name for alias in node.names if re.match("_[a-z]", alias.name))


def test_private_names_are_in_the_engine_and_in_the_docs():
    documentation = (Path(__file__).parents[1] / "docs/architecture.md").read_text(encoding="utf-8")
    usages = {
        (file.relative_to(PACKAGE).parts[0], name)
        for file in PACKAGE.rglob("*.py")
        for name in iter_external_private_names(file)
    }
    assert {layer for layer, _ in usages} == {"engine", "models"}
    assert [name for _, name in usages if f"{name}`" not in documentation] == []


def test_torch_private_names_keep_their_semantics():
    linear = torch.nn.Linear(1, 1, bias=False)
    after, before = linear.register_forward_hook(print), linear.register_forward_pre_hook(repr)
    assert (linear._forward_hooks, linear._forward_pre_hooks) == ({after.id: print}, {before.id: repr})
    after, before = linear.register_full_backward_hook(print), linear.register_full_backward_pre_hook(repr)
    assert (linear._backward_hooks, linear._backward_pre_hooks) == ({after.id: print}, {before.id: repr})
    assert list(linear._parameters.values()) == [linear.weight, None]
    linear.register_buffer("mask", mask := torch.ones(1), persistent=False)
    assert (linear._buffers, linear._non_persistent_buffers_set) == ({"mask": mask}, {"mask"})
    with torch.overrides.BaseTorchFunctionMode() as mode:
        assert torch.overrides._get_current_function_mode() is mode


def test_bridge_flags_processed_weights(get_model_directory):
    model = tlloc.load_model(get_model_directory("gpt2"))
    assert model._weights_processed is False
    model.enable_compatibility_mode(disable_warnings=True)
    assert model._weights_processed is True


def test_stimuli_and_results_need_no_model_library():
    code = """
import sys, tlloc
pairs = tlloc.load_benchmark("sample")["subject_verb_simple"].split()
repr(tlloc.overlap({"a": "L0.H1", "b": "L0.H1"})), tlloc.load, tlloc.cross_validate, tlloc.control_for
print(*{"torch", "transformers", "transformer_lens", "datasets"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
