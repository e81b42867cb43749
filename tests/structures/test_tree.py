import collections
import copy
import functools
import gc
import logging
import pickle
import queue
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from tests.structures.zoo import ZOO, Affine, Mutable, Pair, Plain, Served
from torchrules import RuleError
from torchrules._structures.matching import leaves_like
from torchrules._structures.tree import flatten, leaf_paths, rebuild


def doubled(obj):
    leaves, layout = flatten(obj, "s")
    return rebuild(layout, [2 * leaf for leaf in leaves])


@pytest.mark.parametrize("kind", ZOO)
def test_round_trip_uses_the_new_leaves_and_spares_the_original(kind):
    make, use = ZOO[kind]
    w, b, x = torch.randn(3, 3)
    original = make(w, b)
    leaves, layout = flatten(original, "s")
    rebuilt = rebuild(layout, [leaf if fixed else 2 * leaf for leaf, fixed in zip(leaves, layout.frozen)])
    assert type(rebuilt) is type(original)
    torch.testing.assert_close(use(rebuilt, x), 2 * w * x + 2 * b)
    torch.testing.assert_close(use(original, x), w * x + b)
    assert flatten(make(b, w), "s")[1] == layout


@pytest.mark.parametrize("kind", ZOO)
def test_layout_holds_no_tensor(kind):
    leaves, layout = flatten(ZOO[kind][0](torch.ones(2), torch.ones(2)), "s")
    references = [weakref.ref(leaf) for leaf in leaves]
    del leaves
    if kind in ("registered", "module with closure"):  # These refer to themselves.
        gc.collect()
    assert layout.paths
    assert all(reference() is None for reference in references)


def test_layouts_differ_by_constant_and_its_type():
    layouts = [
        flatten([torch.ones(1), value], "s")[1] for value in (1, 1.0, True, 2, np.ones(2), np.zeros(2))
    ]
    assert len(set(layouts)) == len(layouts)


def test_layout_of_a_module_pickles():
    leaves, layout = flatten(nn.Sequential(nn.Linear(2, 2), nn.ReLU()), "s")
    assert pickle.loads(pickle.dumps(layout)) == layout
    assert rebuild(pickle.loads(pickle.dumps(layout)), leaves)[0].weight is leaves[0]


def test_paths():
    w = torch.ones(1)
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    obj = {
        "net": model,
        "f": lambda x: w * x,
        "p": functools.partial(torch.add, other=w + 1),
        3: Pair(w + 2, w),
    }
    paths = ["s['net'].0.weight", "s['f'].w", "s['p'].keywords['other']", "s[3].w"]
    assert leaf_paths(flatten(obj, "s")[1]) == paths


def test_ties_and_shared_parts_are_kept():
    layer = nn.Linear(2, 2)
    rebuilt = doubled([layer, layer, layer.weight])
    assert rebuilt[0] is rebuilt[1]
    assert rebuilt[2] is rebuilt[0].weight
    assert len(flatten([layer, layer, layer.weight], "s")[0]) == 2
    assert len(flatten([layer, layer, layer.weight], "s", ties=False)[0]) == 5


def test_buffers_and_frozen_parameters_are_frozen_but_detached_leaves_are_not():
    model = Affine(torch.ones(1), torch.ones(1))
    model.b.requires_grad_(False)
    leaves, layout = flatten(model, "m")
    assert dict(zip(leaf_paths(layout), layout.frozen)) == {"m.w": False, "m.b": True, "m.one": True}
    assert flatten(rebuild(layout, [leaf.detach() for leaf in leaves]), "m")[1].frozen == (
        False,
        False,
        True,
    )


def test_later_changes_do_not_reach_the_snapshot():
    scale, settings, table = 2, Plain(torch.ones(1), None), np.ones(2)
    settings.w = 1.0
    obj = Served(x=torch.ones(1), f=lambda: scale, settings=settings, sizes=[1], seen={1}, table=table)
    leaves, layout = flatten(obj, "s")
    scale, settings.w, table[0] = 3, 5.0, 7
    obj.sizes.append(2)
    obj.seen.add(2)
    again = rebuild(layout, leaves)
    assert (again.f(), again.settings.w, again.sizes, again.seen, again.table[0]) == (2, 1.0, [1], {1}, 1)


def test_unchanged_constants_are_the_same_objects():
    calls, w = [], torch.ones(1)
    constants = [Served(a=1), threading.Lock(), logging.getLogger("a"), np.ones(2), torch.Generator()]
    rebuilt = doubled([lambda: calls.append(w), *constants])
    assert all(new is old for new, old in zip(rebuilt[1:], constants))
    rebuilt[0]()
    assert calls == [2]


def test_a_cycle_is_refused_with_its_path_unless_it_holds_no_tensor():
    parent = Plain(torch.ones(1), Served())
    parent.b.fields["parent"] = parent
    with pytest.raises(RuleError, match=r"(?s)`s\.b\.fields\['parent'\]`.*cycle.*register_pytree_node"):
        flatten(parent, "s")
    parent.w = 1
    assert doubled([torch.ones(1), parent])[1] is parent


def hidden_in_a_queue():
    box = queue.SimpleQueue()
    box.put(torch.ones(1))
    return box


@pytest.mark.parametrize(
    "make",
    [hidden_in_a_queue, lambda: {torch.ones(1)}, lambda: torch.compile(nn.Linear(1, 1), backend="eager")],
)
def test_what_cannot_be_rebuilt_is_refused(make):
    with pytest.raises(RuleError, match=r"`s\[0\]`.*cannot be rebuilt"):
        flatten([make()], "s")


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 3),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)),
        lambda: nn.TransformerEncoderLayer(3, 1, 4, dropout=0.0),
    ],
)
def test_torch_modules_work_when_rebuilt(make):
    model, x = make(), torch.randn(2, 3)
    expected = copy.deepcopy(model)
    for parameter in expected.parameters():
        parameter.data *= 2
    torch.testing.assert_close(doubled(model)(x), expected(x))


def test_container_subclasses_keep_type_and_attributes():
    class Stack(list):
        pass

    stack = Stack([torch.ones(1)])
    stack.top = torch.ones(1)
    maxima = torch.ones(1, 1).max(0)
    rebuilt = doubled([stack, collections.Counter(a=torch.ones(1)), maxima])
    assert [type(part) for part in rebuilt] == [Stack, collections.Counter, type(maxima)]
    assert rebuilt[0][0] == rebuilt[0].top == rebuilt[1]["a"] == rebuilt[2].values == 2


def test_zero_and_none_stand_for_whole_subtrees():
    a, b, c, d, e = torch.randn(5, 1)
    layout = flatten({"p": Pair(a, b), "q": [c, d], "r": e, "n": 3}, "s")[1]
    assert leaves_like(layout, {"p": 0, "q": None, "r": a}, "g") == [0, 0, None, None, a]


@pytest.mark.parametrize(
    ("gradient", "message"),
    [
        ({"p": (0, 0)}, r"`g\['p'\]` should be of type Mutable, but is of type tuple"),
        ({"p": Mutable(1.5, 0)}, r"`g\['p'\].w` should be a tensor, but is of type float"),
        ({}, r"`g\['p'\]` is missing"),
        ({"p": 0, "q": 0}, r"`g\['q'\]` has no counterpart"),
    ],
)
def test_a_mismatch_names_its_path(gradient, message):
    layout = flatten({"p": Mutable(torch.ones(1), torch.ones(1))}, "s")[1]
    with pytest.raises(RuleError, match=message):
        leaves_like(layout, gradient, "g")


def test_shares_of_a_tied_gradient_add_and_its_tangents_must_agree():
    w, one = torch.ones(1), torch.ones(1)
    layout = flatten(Pair(w, w), "s")[1]
    assert leaves_like(layout, Pair(one, 2 * one), "g") == [3]
    assert leaves_like(layout, Pair(one, one), "g") == [2]
    assert leaves_like(layout, Pair(one, None), "g") == [None]
    assert leaves_like(layout, Pair(one, one.clone()), "t", tangent=True) == [1]
    with pytest.raises(RuleError, match="tangents of one tensor"):
        leaves_like(layout, Pair(one, 2 * one), "t", tangent=True)
