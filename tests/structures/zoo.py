"""One structure of each kind, around the tensors `w` and `b`, with a way to compute `w * x + b` from it."""

import collections
import dataclasses
import enum
import functools
import types
from typing import NamedTuple

import torch
from torch import nn
from torch.utils import _pytree


class Pair(NamedTuple):
    w: torch.Tensor
    b: torch.Tensor


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Mutable:
    w: torch.Tensor
    b: torch.Tensor
    gain: float = 1.0
    colour: Colour = Colour.RED


@dataclasses.dataclass(frozen=True)
class Frozen:
    w: torch.Tensor
    b: torch.Tensor


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenSlots:
    w: torch.Tensor
    b: torch.Tensor


class Plain:
    def __init__(self, w, b):
        self.w, self.b, self.tags, self.dtype = w, b, ["a"], w.dtype

    def affine(self, x):
        return self.w * x + self.b


class Slotted:
    __slots__ = ("b", "unset", "w")

    def __init__(self, w, b):
        self.w, self.b = w, b


class Served:
    def __init__(self, **fields):
        self.fields = fields

    def __getattr__(self, name):
        return self.fields[name]


class Settings(dict):
    pass


class Registered:
    def __init__(self, w, b):
        self.w, self.b, self.itself = w, b, self


_pytree.register_pytree_node(Registered, lambda r: ([r.w, r.b], None), lambda parts, _: Registered(*parts))


class Affine(nn.Module):
    def __init__(self, w, b):
        super().__init__()
        self.w, self.b = nn.Parameter(w), nn.Parameter(b)
        self.register_buffer("one", torch.ones_like(w))

    def forward(self, x):
        return self.w * x * self.one + self.b


class OwnsClosure(Affine):
    def __init__(self, w, b):
        super().__init__(w, b)
        self.scale = lambda x: self.w * x

    def forward(self, x):
        return self.scale(x) + self.b


def closure(w, b):
    return lambda x: w * x + b


def defaults(w, b):
    return lambda x, w=w, *, b=b: w * x + b


def affine(w, x, *, b):
    return w * x + b


def by_attribute(s, x):
    return s.w * x + s.b


def by_index(s, x):
    return s[0] * x + s[1]


def by_key(s, x):
    return s["w"] * x + s["b"]


def by_call(s, x):
    return s(x)


ZOO = {
    "tuple": (lambda w, b: (w, b, "label"), by_index),
    "list": (lambda w, b: [w, b, None], by_index),
    "deque": (lambda w, b: collections.deque([w, b], 5), by_index),
    "dict": (lambda w, b: {"w": w, "b": b, "act": torch.sqrt}, by_key),
    "ordered dict": (lambda w, b: collections.OrderedDict(w=w, b=b), by_key),
    "default dict": (lambda w, b: collections.defaultdict(list, w=w, b=b), by_key),
    "dict subclass": (lambda w, b: Settings(w=w, b=b), by_key),
    "named tuple": (Pair, by_attribute),
    "dataclass": (Mutable, by_attribute),
    "frozen dataclass": (Frozen, by_attribute),
    "frozen slots": (FrozenSlots, by_attribute),
    "object": (Plain, by_attribute),
    "slots": (Slotted, by_attribute),
    "getattr": (lambda w, b: Served(w=w, b=b), by_attribute),
    "namespace": (lambda w, b: types.SimpleNamespace(w=w, b=b), by_attribute),
    "registered": (Registered, by_attribute),
    "module": (Affine, by_call),
    "nested module": (lambda w, b: nn.Sequential(nn.Identity(), Affine(w, b)), by_call),
    "module with closure": (OwnsClosure, by_call),
    "closure": (closure, by_call),
    "closure of module": (lambda w, b: (lambda m: lambda x: m(x))(Affine(w, b)), by_call),
    "defaults": (defaults, by_call),
    "partial": (lambda w, b: functools.partial(affine, w, b=b), by_call),
    "method": (lambda w, b: Plain(w, b).affine, by_call),
    "tensor method": (lambda w, b: (w.mul, b), lambda s, x: s[0](x) + s[1]),
}
