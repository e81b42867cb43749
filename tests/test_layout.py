"""The rules that keep the tree readable: imports point one way, and private torch names have one home."""

import ast
import collections
import functools
import graphlib
import itertools
import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_bytes()
    )
    for path in sorted((ROOT / "torchrules").rglob("*.py"))
}
#: Within each package, a layer imports only from itself and from those before it.
LAYERS = {
    "torchrules": "_errors _words _signatures _events _torch _differences _structures _rule _interop "
    "diagnostics testing _cli __main__",
    "torchrules._rule": "markers module autocast reading primitives record watching stale_attributes in_place "
    "projection forward written written_vmap opaque derivative inlining "
    "call by_autograd generated fast keys compiled runner self_test base explain",
    "torchrules.diagnostics": "_collections _model _sources _imports _statuses _record _analysis "
    "_writing _findings _settings _triage _overview _answers _session _report _block _magic _run",
    "torchrules.diagnostics._record": "stacks event_log facts weak_table op_kinds loss_terms sites variables "
    "measuring schedule patches inventory tracing passes rules crash recorder",
}


#: Any module under `_torch/` may name these. Each of their members still has one home.
PRIVATE_MODULES = {"_C", "_dynamo", "_functorch", "eval_frame", "variables"}


def imports(nodes):
    """Each dotted name that is imported, with the local name for it."""
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            yield from ((f"{node.module}.{each.name}", each.asname or each.name) for each in node.names)
        elif isinstance(node, ast.Import):
            yield from ((each.name, each.asname or each.name) for each in node.names)


def nodes_that_run(node):
    yield node
    only_for_types = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    for child in node.orelse if only_for_types else ast.iter_child_nodes(node):
        yield from nodes_that_run(child)


def own_modules_imported(nodes):
    names = (name if name in MODULES else name.rpartition(".")[0] for name, _ in imports(nodes))
    return {name for name in names if name in MODULES}


@pytest.mark.parametrize("package", LAYERS)
def test_imports_point_one_way(package):
    layers = LAYERS[package].split()

    def height(module):
        """What is not listed comes last."""
        if not module.startswith(f"{package}."):
            return None
        layer = module.removeprefix(f"{package}.").partition(".")[0]
        return layers.index(layer) if layer in layers else len(layers)

    assert all(f"{package}.{layer}" in MODULES for layer in layers)
    upwards = [
        (module, other)
        for module, tree in MODULES.items()
        for other in own_modules_imported(ast.walk(tree))
        if None not in (height(module), height(other)) and height(other) > height(module)
    ]
    assert upwards == []


def test_no_modules_import_each_other():
    """Imports inside functions count too, since they only hide a cycle."""
    needs = {module: own_modules_imported(nodes_that_run(tree)) for module, tree in MODULES.items()}
    assert "torchrules._cli" in needs["torchrules.__main__"]
    graphlib.TopologicalSorter(needs).prepare()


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


def member_read(node):
    """The owner and the name in `a.b`, `getattr(a, "b")` and `vars(a)["b"]`."""
    match node:
        case (
            ast.Attribute(owner, name)
            | ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [owner, ast.Constant(str(name)), *_])
            | ast.Subscript(ast.Call(ast.Name("vars"), [owner]), ast.Constant(str(name)))
        ):
            return owner, name
    return None, None


def dotted_name(node, aliases):
    """What an expression stands for, if it is a chain of members that starts from an import."""
    if isinstance(node, ast.Name):
        return aliases.get(node.id)
    owner, name = member_read(node)
    start = owner and dotted_name(owner, aliases)
    return start and f"{start}.{name}"


def aliases_in(tree):
    aliases = {"torch": "torch"} | {local: name for name, local in imports(ast.walk(tree))}
    for node in ast.walk(tree):
        match node:
            case (
                ast.Assign([ast.Name(local)], value)
                | ast.AnnAssign(ast.Name(local), _, value)
                | ast.NamedExpr(ast.Name(local), value)
            ) if name := dotted_name(value, aliases):
                aliases[local] = name
    return aliases


def strings_in(tree):
    """Those that code uses, as opposed to docstrings."""
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    constants = (node for node in ast.walk(tree) if isinstance(node, ast.Constant) and node not in docstrings)
    return [node.value for node in constants if isinstance(node.value, str)]


def paths_in_strings(tree, aliases):
    """Each path into torch that is spelt in a string, or as an owner in torch followed by a member's name."""
    paths = [path for text in strings_in(tree) for path in re.findall(r"(?<![\w.])torch(?:\.\w+)+", text)]
    for node in ast.walk(tree):
        items = getattr(node, "elts", None) or (node.args if isinstance(node, ast.Call) else [])
        for owner, name in itertools.pairwise(items):
            if (
                isinstance(name, ast.Constant)
                and str(name.value).isidentifier()
                and dotted_name(owner, aliases)
            ):
                paths.append(f"{dotted_name(owner, aliases)}.{name.value}")
    return paths


def private_torch_names(tree):
    """The last part of each private path into torch, and torch's private members on any object."""
    aliases = aliases_in(tree)
    reads = [(node, *member_read(node)) for node in ast.walk(tree) if member_read(node)[0]]
    owners = {owner for _, owner, _ in reads}
    paths = [name for name, _ in imports(ast.walk(tree))]
    paths += [dotted_name(node, aliases) or "" for node, _, _ in reads if node not in owners]
    paths += paths_in_strings(tree, aliases)
    in_torch = [path.split(".") for path in paths if path.startswith("torch.")]
    members = {name for _, owner, name in reads if ast.unparse(owner).partition(".")[0] != "self"}
    members |= {name for text in strings_in(tree) for name in re.findall(r"(?:^|[\w})]\.)(_\w+)", text)}
    return {parts[-1] for parts in in_torch if any(map(is_private, parts))} | (
        members & members_of_torch_classes()
    )


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("torch._C._foo()", "_foo"),
        ("c = torch._C\nc._foo", "_foo"),
        ("def f():\n    c: Any = torch._C\n    d = c.inner\n    return d.foo", "foo"),
        ("from torch._x import y", "y"),
        ("from torch._x import y as z\nz.foo", "foo"),
        ("from torch.autograd import forward_ad as fwd\nfwd._level", "_level"),
        ("import torch.autograd.graph as graph\ngraph._foo", "_foo"),
        ("getattr(torch._C, '_foo', None)", "_foo"),
        ("vars(torch.autograd)['_foo']", "_foo"),
        ("tensor._version", "_version"),
        ("sys.modules.get('torch._foo')", "_foo"),
        ("importlib.import_module('torch._x.y')", "y"),
        ("POINT = torch.autograd, '_foo'", "_foo"),
        ("patch(torch.autograd, '_foo', new)", "_foo"),
        ("operator.attrgetter('_base')", "_base"),
        ("SOURCE = '{}._version'", "_version"),
    ],
)
def test_a_private_name_is_seen_however_it_is_reached(source, name):
    assert name in private_torch_names(ast.parse(source))


def test_each_private_torch_name_has_one_home():
    homes = collections.defaultdict(list)
    for module, tree in MODULES.items():
        for name in private_torch_names(tree):
            homes[name].append(module)
    misplaced = [
        f"{name}: {modules}"
        for name, modules in homes.items()
        if (len(modules) > 1 and name not in PRIVATE_MODULES)
        or not all("._torch." in module for module in modules)
    ]
    assert not misplaced, "\n".join(misplaced)
