"""The twins of `reflection`'s functions, which act on Dynamo's symbolic objects while it traces."""

import collections
import functools
import inspect
import types
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo import variables
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource, DictGetItemSource
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew, VariableTracker
from torch._dynamo.variables.tensor import SymNodeVariable
from torch._library.fake_class_registry import FakeScriptObject

from torchrules._torch import anatomy
from torchrules._torch.dynamo import add_guard, add_lambda, break_graph, guard_from_root, value_at


def call_twin(twin: str, args: tuple[Any, ...]) -> Any:
    result = None
    comptime(_assign_result)
    return result


def _assign_result(context: Any) -> None:
    tx = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    twin = _TWINS[tx.symbolic_locals["twin"].as_python_constant()]
    args = [arg.realize() for arg in tx.symbolic_locals["args"].items]
    tx.symbolic_locals["result"] = symbolic(twin(tx, *args))


def symbolic(value: Any) -> Any:
    if isinstance(value, VariableTracker):
        return value
    if isinstance(value, tuple):
        return variables.TupleVariable([symbolic(item) for item in value])
    if isinstance(value, dict):
        items = {symbolic(key): symbolic(item) for key, item in value.items()}
        return variables.ConstDictVariable(items, mutation_type=ValueMutationNew())
    if isinstance(value, types.FunctionType):
        return variables.UserFunctionVariable(value)
    return variables.ConstantVariable.create(value)


class _Lifting(NamedTuple):
    """Collects the symbolic numbers that stand directly in named tuples of these classes."""

    holders: tuple[type, ...]
    numbers: list[Any]
    is_held: bool = False


def _example(var: Any, lifting: _Lifting | None = None) -> Any:
    """The Python object that stands behind a symbolic one; for a tensor, a fake."""
    var = var.realize()
    if lifting and lifting.is_held and (isinstance(var, SymNodeVariable) or _type_of(var) is torch.Size):
        lifting.numbers.append(var)
        return (anatomy.LiftedSize if _type_of(var) is torch.Size else anatomy.Lifted)(
            len(lifting.numbers) - 1
        )
    if isinstance(var, variables.NumpyNdarrayVariable):
        _give_up("a NumPy array")
    if isinstance(var, variables.TensorVariable):
        return var.as_proxy().node.meta["example_value"]
    if isinstance(var, SymNodeVariable):
        return var.evaluate_expr()
    if isinstance(var, variables.AutogradFunctionVariable):
        return var.fn_cls
    if isinstance(var, variables.NestedUserFunctionVariable):
        return var.get_function()
    cls = _type_of(var)
    if cls in (list, tuple):
        return cls([_example(item, lifting) for item in var.items])
    if issubclass(cls, tuple) and hasattr(cls, "_make"):
        inner = lifting and lifting._replace(is_held=cls in lifting.holders)
        return cls._make([_example(item, inner) for item in var.items])
    if isinstance(var, variables.UserDefinedObjectVariable):
        if var.source and not isinstance(var.value, types.MethodType):
            add_guard(var.source, GuardBuilder.ID_MATCH)
        # A process group is traced as a script object.
        return var.value.real_obj if isinstance(var.value, FakeScriptObject) else var.value
    return var.as_python_constant()


def _type_of(var: Any) -> Any:
    try:
        return var.python_type()
    except NotImplementedError:
        return types.BuiltinMethodType if isinstance(var, variables.GetAttrVariable) else type(None)


def _identify(tx: Any, obj: Any, classify: Any) -> Any:
    cls = _type_of(obj)
    if isinstance(obj, variables.TensorVariable):
        obj = _example(obj)
    elif cls is FakeScriptObject:
        cls = type(obj := obj.value.real_obj)
    elif isinstance(obj, variables.UserDefinedObjectVariable):
        obj = obj.value
    return classify.get_function()(cls), cls.__name__, id(obj)


def _identify_each(tx: Any, objects: Any, classify: Any) -> Any:
    return tuple(_identify(tx, obj.realize(), classify) for obj in objects.items)


def _untraced_lifting(tx: Any, holders: Any, function: Any, *args: Any) -> Any:
    lifting = _Lifting(holders.as_python_constant(), [])
    return _untraced(tx, function, *args, lifting=lifting), tuple(lifting.numbers)


def _untraced(tx: Any, function: Any, *args: Any, lifting: _Lifting | None = None) -> Any:
    try:
        examples = [_example(arg, lifting) for arg in args]
    except NotImplementedError:
        _give_up("an object made inside compiled code")
    return function.get_function()(*examples)


def _attribute(tx: Any, obj: Any, name: str) -> Any:
    read = getattr(obj, "var_getattr", None) or obj.tp_getattro_impl  # Renamed in 2.14.
    return read(tx, name)


def _attributes(tx: Any, obj: Any, skipped: Collection[str] = ()) -> Any:
    if not isinstance(obj, variables.UserDefinedObjectVariable):
        if isinstance(obj, variables.TupleVariable):
            return {}
        _give_up(f"the attributes of {obj}")
    stored = anatomy.stored_attributes(obj.value)
    slots = anatomy.slots_of(_type_of(obj))
    if obj.source:
        _guard_names(obj.source, obj.value, skipped)
    found = {}
    for name, value in stored.items():
        if name in skipped:
            continue
        if name in slots or isinstance(obj, variables.UnspecializedNNModuleVariable):
            found[name] = _attribute(tx, obj, name)
        else:
            source = obj.source and DictGetItemSource(AttrSource(obj.source, "__dict__"), name)
            found[name] = VariableTracker.build(tx, value, source)
    found.update(tx.output.side_effects.store_attr_mutations.get(obj, {}))
    names = [name for name in found if name not in slots] + [name for name in slots if name in found]
    return {name: found[name] for name in names if not isinstance(found[name], variables.DeletedVariable)}


def _guard_names(source: Any, obj: object, empty: Collection[str]) -> None:
    """Recompile once the object gains an attribute, or one of its `empty` tables an entry."""
    count = len(anatomy.stored_attributes(obj))

    def is_same(value: object) -> bool:
        stored = anatomy.stored_attributes(value)
        return len(stored) == count and not any(map(stored.get, empty))

    def SAME_NAMES(builder: Any, guard: Any) -> None:  # Dynamo's logs show this name.
        add_lambda(builder.get_guard_manager(guard), is_same, "attributes")

    if not isinstance(obj, dict):
        add_guard(source, SAME_NAMES)
    elif type(obj).__dictoffset__:  # A dict's guards cannot be Python's.
        add_guard(AttrSource(source, "__dict__"), GuardBuilder.SEQUENCE_LENGTH)
        if not dict.__len__(obj):  # Torch then skips the guards under it.
            guard_from_root(source, lambda value: isinstance(value, dict) and is_same(value), "attributes")


def _tensor_attributes(tx: Any, tensor: Any, wanted: Any) -> Any:
    """A tensor's Python attributes, if it is of a subclass or has one of the `wanted` names, which may be any."""
    names, source = wanted.as_python_constant(), tensor.source
    real = value_at(tx.output, source) if source and source.subguards_allowed() else None
    if not isinstance(real, Tensor) or not anatomy.is_thin(type(real)):
        real = None

    def stored(value: Any) -> set[str]:
        return {
            key for key in vars(value) if not key.startswith("_dynamo") and (names is None or key in names)
        }

    present = set() if real is None else stored(real)
    if real is not None and names != ():

        def SAME_ATTRIBUTES(builder: Any, guard: Any) -> None:  # Dynamo's logs show this name.
            add_lambda(builder.get_guard_manager(guard), lambda value: stored(value) == present, "attributes")

        add_guard(source, SAME_ATTRIBUTES)
    found = {
        key: VariableTracker.build(tx, vars(real)[key], AttrSource(source, key)) for key in sorted(present)
    }
    assigned = tx.output.side_effects.store_attr_mutations.get(tensor, {})
    found.update({key: value for key, value in assigned.items() if not hasattr(Tensor, key)})
    cls = _type_of(tensor)
    is_thin = cls is not Tensor and anatomy.is_thin(cls)
    is_seen = names is None or any(hasattr(cls, key) and not hasattr(Tensor, key) for key in names)
    return found if found or (is_thin and is_seen) else None


def _set_attributes(tx: Any, obj: Any, values: Any) -> None:
    effects, slots = tx.output.side_effects, anatomy.slots_of(_type_of(obj))
    store_in_dict = getattr(effects, "store_instance_dict_attr", effects.store_attr)
    for name, value in values.keys_as_python_constant().items():
        (effects.store_attr if name in slots else store_in_dict)(obj, name, value)


def _split_module(tx: Any, module: Any) -> Any:
    effects = tx.output.side_effects
    assigned = effects.store_attr_mutations.get(module, {})
    stored = vars(module.value) if isinstance(module, variables.UserDefinedObjectVariable) else {}
    empty = tuple(
        name
        for name in anatomy.empty_tables(stored)
        if name not in assigned
        and not (stored[name] in effects and effects.is_modified(effects[stored[name]]))
    )
    return empty, _attributes(tx, module, empty)


def _add_empty_tables(tx: Any, module: Any, names: Any) -> None:
    before_2_14 = functools.partial(variables.ConstDictVariable, user_cls=collections.OrderedDict)
    make = getattr(variables.dicts, "OrderedDictVariable", before_2_14)
    tables = {name: make({}, mutation_type=ValueMutationNew()) for name in names.as_python_constant()}
    _set_attributes(tx, module, symbolic(tables))


def _new_namespace(tx: Any, cls: Any) -> Any:
    # Dynamo cannot call this class, but can track an instance and make it when it leaves the graph.
    effects = tx.output.side_effects
    example = types.SimpleNamespace.__new__(cls.value)
    made = variables.UserDefinedObjectVariable(
        example,
        cls_source=cls.source,
        base_cls_vt=cls,
        init_args=[],
        mutation_type=AttributeMutationNew(cls.source),
    )
    effects.id_to_variable[id(example)] = made
    effects.keepalive.append(example)
    return made


def _split_function(tx: Any, function: Any) -> Any:
    if isinstance(function, variables.NestedUserFunctionVariable):
        nested: Any = function
        defaults = len(nested.defaults.items) if nested.defaults else 0
        keywords = list(nested.kwdefaults.keys_as_python_constant()) if nested.kwdefaults else []
    elif isinstance(function, variables.UserFunctionVariable):
        real = function.get_function()
        if real.__closure__ and anatomy.is_global(real):
            return None, {}
        defaults, keywords = len(real.__defaults__ or ()), list(real.__kwdefaults__ or ())
    else:  # One of torch's own.
        return None, {}
    # Binding a call makes Dynamo find the cells and defaults, with the sources that guard them.
    code, nothing = function.get_code(), symbolic(None)
    keyword_only = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    required = {name: nothing for name in keyword_only if name not in keywords}
    bound = function.bind_args(tx, [nothing] * (code.co_argcount - defaults), required)

    def value_of(name: str) -> Any:
        in_cell = name in code.co_freevars or name in code.co_cellvars
        return tx.output.side_effects.load_cell(bound[name]) if in_cell else bound[name]

    keys = [
        *(("cell", name) for name in code.co_freevars),
        *(("default", name) for name in anatomy.default_names(code, defaults)),
        *(("keyword default", name) for name in keywords),
    ]
    parts = {key: value_of(key[1]) for key in keys}
    if parts and not isinstance(function, variables.NestedUserFunctionVariable):
        if function.source:
            add_guard(AttrSource(function.source, "__dict__"), GuardBuilder.SEQUENCE_LENGTH)
        for name, value in vars(real).items():
            source = function.source and AttrSource(function.source, name)
            parts["attribute", name] = VariableTracker.build(tx, value, source)
    for name, value in tx.output.side_effects.store_attr_mutations.get(function, {}).items() if parts else ():
        parts["attribute", name] = value
    return anatomy.template_of(code, function.get_globals()), parts


def _join_function(tx: Any, template: Any, keys: Any, values: Any) -> Any:
    parts = dict(zip(keys.as_python_constant(), values.items))
    code, cells = template.get_code(), []
    for name in code.co_freevars:
        cells.append(tx.output.side_effects.track_cell_new())
        tx.output.side_effects.store_cell(cells[-1], parts["cell", name])
    defaults = tuple(anatomy.named(parts, "default").values())
    keywords = anatomy.named(parts, "keyword default")
    make = variables.NestedUserFunctionVariable
    function = make(
        fn_name=symbolic(code.co_name),
        code=variables.ConstantVariable(code),
        f_globals=template.get_globals(),
        defaults=symbolic(defaults) if defaults else None,
        kwdefaults=symbolic(keywords) if keywords else None,
        closure=symbolic(tuple(cells)) if cells else None,
        **({"annotations": None} if "annotations" in inspect.signature(make.__init__).parameters else {}),
    )
    if anatomy.named(parts, "attribute"):
        _give_up("a function that has attributes")
    return function


def _split_method(tx: Any, method: Any) -> Any:
    if isinstance(method, variables.UserMethodVariable):
        return method.fn, method.obj
    if isinstance(method, variables.GetAttrVariable):
        return method.name, method.obj
    if isinstance(method, variables.UserDefinedObjectVariable) and _type_of(method) is types.MethodType:
        return _attribute(tx, method, "__func__"), _attribute(tx, method, "__self__")
    if isinstance(getattr(getattr(method, "value", None), "__self__", None), Tensor):
        _give_up("a tensor's method that was looked up outside the compiled code")
    return None, None


def _bind(tx: Any, function: Any, owner: Any) -> Any:
    return variables.UserMethodVariable(function.get_function(), owner)


def _count_uses(tx: Any, tensors: Any) -> Any:
    return tuple(len(tensor.realize().as_proxy().node.users) for tensor in tensors.items)


def _push_mode(tx: Any, mode: Any) -> None:
    # Pushed and popped unrecorded, since Dynamo allows no side effect in the body of a checkpoint.
    tx.symbolic_torch_function_state.push_torch_function_mode(mode)


def _pop_mode(tx: Any) -> None:
    tx.symbolic_torch_function_state.pop_torch_function_mode()


def _give_up(what: str) -> None:
    break_graph(
        "torchrules cannot take a structure apart",
        f"torchrules cannot look into {what} while compiling. Pass its tensors on their own.",
    )


_TWINS: dict[str, Any] = {
    "identify": _identify,
    "identify_each": _identify_each,
    "split_module": _split_module,
    "add_empty_tables": _add_empty_tables,
    "untraced": _untraced,
    "untraced_lifting": _untraced_lifting,
    "attributes": _attributes,
    "tensor_attributes": _tensor_attributes,
    "set_attributes": _set_attributes,
    "new_namespace": _new_namespace,
    "split_function": _split_function,
    "join_function": _join_function,
    "split_method": _split_method,
    "bind": _bind,
    "count_uses": _count_uses,
    "push_mode": _push_mode,
    "pop_mode": _pop_mode,
}
