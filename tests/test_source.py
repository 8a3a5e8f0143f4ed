"""Rules of the source that no linter knows. The order of imports is in pyproject.toml."""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "colo"
SOURCES = {str(path.relative_to(PACKAGE)): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
# Names with an underscore that belong to Python's own library, or to Hydra.
NOT_TORCH = {"_replace", "_asdict", "_fields", "_exit", "_actions", "_clear", "_run_exitfuncs", "_current_frames"}
# colo reads what transformers keeps on a model.
TRANSFORMERS = {
    *("_from_model_config", "_init_weights", "_model_mapping", "_weight_conversions"),
    *("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"),
    *("_keys_to_ignore_on_load_unexpected", "_keys_to_ignore_on_save"),
    "_apply_gate",
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def own_names(trees):
    """The functions, fields and attributes that these modules define."""
    names = set()
    for tree in trees:
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                names.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                names.add(node.id)
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                names.update([node.attr] if ast.unparse(node.value) == "self" else [])
    return names


def foreign_private_names(tree, known):
    """What a module uses of other libraries' private attributes, and of torch's private modules."""
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            is_in_torch = ast.unparse(node).startswith("torch.") and not ast.unparse(node).startswith("torch.ops.")
            if is_private(node.attr) and (is_in_torch or node.attr not in known):
                found.add(node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            name = node.args[1]
            if isinstance(name, ast.Constant) and is_private(name.value) and name.value not in known:
                found.add(name.value)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if parts[0] == "torch" and any(map(is_private, parts)):
                    found.add(".".join(parts))
    # aten's operators are public under their own names, some of which start with an underscore.
    return found - {node.attr for node in ast.walk(tree) if is_operator(node)}


def is_operator(node):
    return isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("torch.ops.aten", "aten")


def test_every_private_torch_api_goes_through_compat():
    others = {name: tree for name, tree in SOURCES.items() if name != "compat.py"}
    known = own_names(others.values()) | NOT_TORCH | TRANSFORMERS
    uses = {name: foreign_private_names(tree, known) for name, tree in others.items()}
    assert {name: found for name, found in uses.items() if found} == {}


@pytest.mark.parametrize(
    "code",
    ["torch._C.f()", "module._parameters", "getattr(x, '_version')", "import torch._dynamo", "from torch import _C"],
)
def test_a_private_api_is_noticed(code):
    assert foreign_private_names(ast.parse(code), known={"_C"})


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for name, tree in SOURCES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(name)
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}


def test_only_errors_and_compat_stand_beside_the_packages():
    assert {path.stem for path in PACKAGE.glob("*.py")} == {"__init__", "compat", "errors"}
