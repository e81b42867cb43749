"""The rules that keep the tree readable: imports point one way, and private torch names have one home."""

import ast
import collections
import functools
from pathlib import Path

import torch

PACKAGE = Path(__file__).parents[1] / "torchrules"
MODULES = {path: ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")}
#: A layer imports only from itself and from those before it.
LAYERS = [
    "_errors",
    "_events",
    "_torch",
    "_structures",
    "_rule",
    "_interop",
    "diagnostics",
    "testing",
    "_cli",
    "__main__",
]


def imported_by(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


@functools.cache
def members_of_torch_classes():
    owners = (
        torch.Tensor,
        torch.nn.Module(),
        torch.autograd.Function,
        torch.autograd.graph.Node,
        torch._C._FunctionBase,
    )
    return {name for owner in owners for name in dir(owner) if is_private(name)} | {"_forward_cls"}


def private_torch_names(tree):
    """The last part of each private import or attribute of torch, and torch's private members on any object."""
    for name in imported_by(tree):
        if name.startswith("torch.") and any(map(is_private, name.split("."))):
            yield name.rpartition(".")[2]
    chained = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            root, *parts = ast.unparse(node).split(".")
            is_from_torch = root in ("torch", "_C", "forward_ad") and (
                root == "_C" or any(map(is_private, parts))
            )
            if (is_from_torch and id(node) not in chained) or (
                root != "self" and node.attr in members_of_torch_classes()
            ):
                yield node.attr


def test_imports_point_one_way():
    backwards = []
    for path, tree in MODULES.items():
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for parts in (name.split(".") for name in imported_by(tree)):
            if (
                layer in LAYERS
                and parts[0] == "torchrules"
                and parts[1:2]
                and parts[1] in LAYERS[LAYERS.index(layer) + 1 :]
            ):
                backwards.append((path.name, parts[1]))
    assert backwards == []


def test_each_private_torch_name_has_one_home():
    homes = collections.defaultdict(set)
    for path, tree in MODULES.items():
        for name in private_torch_names(tree):
            homes[name].add(path.relative_to(PACKAGE).as_posix())
    assert "_version" in homes
    misplaced = {
        name: paths
        for name, paths in homes.items()
        if name != "_C" and (len(paths) > 1 or not min(paths).startswith("_torch/"))
    }
    assert not misplaced, "\n".join(f"{name}: {sorted(paths)}" for name, paths in misplaced.items())
