"""Every way to write one of torch's ops."""

import functools
import inspect
import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torchrules._torch import dynamo, op_schemas

#: Names under which torch has one op.
_SYNONYMS = [
    ("abs", "absolute"),
    ("acos", "arccos"),
    ("acosh", "arccosh"),
    ("asin", "arcsin"),
    ("asinh", "arcsinh"),
    ("atan", "arctan"),
    ("atan2", "arctan2"),
    ("atanh", "arctanh"),
    ("cat", "concat", "concatenate"),
    ("cholesky", "linalg_cholesky"),
    ("clamp", "clip"),
    ("det", "linalg_det"),
    ("digamma", "special_digamma", "special_psi"),
    ("div", "divide", "true_divide"),
    ("erf", "special_erf"),
    ("erfc", "special_erfc"),
    ("erfinv", "special_erfinv"),
    ("exp2", "special_exp2"),
    ("expm1", "special_expm1"),
    ("ge", "greater_equal"),
    ("gt", "greater"),
    ("i0", "special_i0"),
    ("igamma", "special_gammainc"),
    ("igammac", "special_gammaincc"),
    ("inverse", "linalg_inv"),
    ("le", "less_equal"),
    ("lgamma", "special_gammaln"),
    ("log1p", "special_log1p"),
    ("log_softmax", "special_log_softmax"),
    ("logit", "special_logit"),
    ("logsumexp", "special_logsumexp"),
    ("lt", "less"),
    ("matmul", "linalg_matmul"),
    ("matrix_exp", "linalg_matrix_exp"),
    ("matrix_power", "linalg_matrix_power"),
    ("movedim", "moveaxis"),
    ("mul", "multiply"),
    ("mvlgamma", "special_multigammaln"),
    ("ne", "not_equal"),
    ("neg", "negative"),
    ("outer", "ger"),
    ("polygamma", "special_polygamma"),
    ("round", "special_round"),
    ("sigmoid", "special_expit"),
    ("sinc", "special_sinc"),
    ("slogdet", "linalg_slogdet"),
    ("softmax", "special_softmax"),
    ("sub", "subtract"),
    ("transpose", "swapaxes", "swapdims"),
    ("trunc", "fix"),
    ("vstack", "row_stack"),
    ("xlogy", "special_xlogy"),
]
#: With an underscore these fill a tensor, and do not compute from it what the op does.
_NOT_IN_PLACE_FORMS = ("bernoulli", "normal")
#: Each op that has an operator, with its name in the `operator` module.
_OPERATORS = {
    **{name: name for name in ("abs", "add", "eq", "ge", "gt", "le", "lt", "matmul", "mul", "ne", "neg")},
    **{"pow": "pow", "sub": "sub", "div": "truediv", "floor_divide": "floordiv", "remainder": "mod"},
}


def _abs(x: Any, /) -> Any:
    return operator.abs(x)


def _prod(iterable: Any, /, *, start: Any = 1) -> Any:
    for item in iterable:
        start = start * item
    return start


#: For an op, the function of Python's that calls it, which Dynamo offers to no mode; and that function spelt out.
_BUILT_IN: dict[str, tuple[Any, Any]] = {"abs": (abs, _abs), "mul": (math.prod, _prod)}


def show_to_dynamo(op: Any) -> None:
    """Have compiled code offer a mode each spelling of the op, and Python's own functions that call it."""
    dynamo.offer_to_modes(spellings_of(op))
    if dispatches(op) and op.__module__ == functional.__name__:
        torch.compiler.allow_in_graph(op)  # It offers no function that it inlines.
    for name in [name for name in _BUILT_IN if getattr(torch, name) in spellings_of(op)]:
        dynamo.trace_instead(*_BUILT_IN.pop(name))


class Spelling(NamedTuple):
    #: The op in torch's registry that has its parameters, if there is one.
    operator: Any
    in_place: bool = False
    is_method: bool = False
    #: As in `2 - x`, where the tensor comes first.
    reflected: bool = False


@functools.cache
def spellings_of(op: Any) -> dict[Any, Spelling]:
    """The op's spellings, by the function that a torch function mode is given. Empty if no mode sees `op`."""
    name = name_of(op)
    found: dict[Any, Spelling] = {}
    for synonym in next((group for group in _SYNONYMS if name in group), [name]):
        found.update(_by_name(synonym))
        in_place = _by_name(synonym + "_")
        found.update(in_place if op in in_place or name not in _NOT_IN_PLACE_FORMS else {})
        found.update(_by_operator(synonym))
    if _is_never_offered(op):
        return {}
    if op in found or getattr(operator, getattr(op, "__name__", ""), None) is op:
        return found
    if op_schemas.is_operator(op):
        packet = op_schemas.packet_of(op)
        return {each: Spelling(each) for each in (packet, *op_schemas.overloads(packet))}
    overridable = torch.overrides.get_overridable_functions().values()
    return {op: Spelling(None)} if dispatches(op) or any(op in group for group in overridable) else {}


def _is_never_offered(op: Any) -> bool:
    """Whether a mode gets another op in its place, as it gets `add` for `__radd__` and `interpolate` for `upsample`."""
    name = name_of(op)
    if inspect.isfunction(op) and vars(functional).get(name) is op:
        return not (dispatches(op_schemas.alternatives_of(op)[0]) or op_schemas.aten_packet(name))
    return name.startswith("__r") and hasattr(Tensor, "__" + name[3:])


def name_of(op: Any) -> str:
    name: str = getattr(op_schemas.packet_of(op), "__name__", "")
    if vars(functional).get(name.removeprefix("_")) is op:
        name = name.removeprefix("_")
    for known, symbol in _OPERATORS.items():
        if name in (symbol, f"__{symbol}__", f"__i{symbol}__"):
            return known
    return name if name.endswith("__") else name.removesuffix("_")


def _by_name(name: str) -> dict[Any, Spelling]:
    # The registry's `__getitem__` is TorchScript's, for lists.
    packet, in_place = None if name.endswith("__") else op_schemas.aten_packet(name), _works_in_place(name)
    prefix, _, rest = name.partition("_")
    functions = [getattr(torch, name, None), op_schemas.binding_for_functional(name)]
    functions += [f for key, f in vars(functional).items() if name in (key, getattr(f, "__name__", None))]
    if prefix in ("special", "linalg", "fft"):
        functions.append(getattr(getattr(torch, prefix), rest, None))
    functions += [
        each for f in functions if inspect.isfunction(f) for each in op_schemas.alternatives_of(f)[1:]
    ]
    found = {f: Spelling(packet, in_place) for f in functions if inspect.isroutine(f)}
    if inspect.isroutine(method := getattr(Tensor, name, None)):
        found[method] = Spelling(packet, in_place, is_method=True)
    if packet is not None:
        found.update({each: Spelling(each, in_place) for each in (packet, *op_schemas.overloads(packet))})
    return found


def _works_in_place(name: str) -> bool:
    if name.startswith("__"):
        return name == "__setitem__" or (name.startswith("__i") and hasattr(Tensor, "__" + name[3:]))
    return name.endswith("_")


def _by_operator(name: str) -> dict[Any, Spelling]:
    if name not in _OPERATORS:
        return {}
    found = {}
    for prefix in ("r", "i", ""):
        method = getattr(Tensor, f"__{prefix}{_OPERATORS[name]}__", None)
        if method is not None:
            found[method] = Spelling(
                op_schemas.aten_packet(name), in_place=prefix == "i", is_method=True, reflected=prefix == "r"
            )
    return found


def dispatches(function: object) -> bool:
    """Whether it is written in Python, and offers itself to torch function modes."""
    return inspect.isfunction(function) and "handle_torch_function" in function.__code__.co_names
