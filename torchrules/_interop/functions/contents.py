"""What a tensor or a collection held after each run of a forward that changes it in place."""

import abc
import collections
import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchrules._torch import eager, functorch

#: The number of a run, for the time before the first.
BEFORE_ALL = -1


class Contents(abc.ABC):
    def __init__(self, holder: Any, run: int) -> None:
        self.holder = holder
        #: By the run that left it so.
        self.copies = {run: self.copy()}

    def note_run(self, run: int) -> None:
        if self.has_changed():
            self.copies[run] = self.copy()

    @property
    def varies(self) -> bool:
        return len(self.copies) > 1

    def copy_at(self, run: int) -> Any:
        return self.copies[max((each for each in self.copies if each <= run), default=min(self.copies))]

    @abc.abstractmethod
    def copy(self) -> Any: ...

    @abc.abstractmethod
    def has_changed(self) -> bool: ...

    @abc.abstractmethod
    def as_left_by(self, run: int) -> contextlib.AbstractContextManager[None]:
        """Afterwards it holds the latest contents again, with whatever the block changed."""


def contents_of(value: object, run: int) -> Contents | None:
    if isinstance(value, (list, collections.deque, set)):
        return _Items(value, run)
    if not isinstance(value, Tensor) or torch.nn.parameter.is_lazy(value):
        return None
    return _Elements(value, run) if value.layout is torch.strided and functorch.raw(value) is value else None


class _Elements(Contents):
    def copy(self) -> Tensor:
        self._version = eager.version(self.holder)
        return self.holder.detach().clone()  # type: ignore[no-any-return]

    def has_changed(self) -> bool:
        return eager.version(self.holder) != self._version

    @contextlib.contextmanager
    def as_left_by(self, run: int) -> Iterator[None]:
        latest, then = self.holder.detach().clone(), self.copy_at(run)
        self._write(then)
        try:
            yield
        finally:
            now = self.holder.detach()
            self._write(
                torch.where(now == then, latest, now) if now.shape == latest.shape == then.shape else latest
            )

    def _write(self, values: Tensor) -> None:
        """Through `.data`, since this is no change that autograd should object to."""
        if values.shape == self.holder.shape:
            self.holder.data.copy_(values)
        else:
            self.holder.data = values.clone()


class _Items(Contents):
    def copy(self) -> list[Any]:
        self._items = list(self.holder)
        return self._items

    def has_changed(self) -> bool:
        return len(self._items) != len(self.holder) or not _starts_with(self._items, self.holder)

    @contextlib.contextmanager
    def as_left_by(self, run: int) -> Iterator[None]:
        latest, then = list(self.holder), self._without_others(run)
        self._write(then)
        try:
            yield
        finally:
            taken, added = _without(then, self.holder), _without(list(self.holder), then)
            self._write(_without(latest, taken) + added)

    def _without_others(self, run: int) -> list[Any]:
        """Where the runs add to a stack or a queue, each must find its own items and not its neighbours'."""
        then, first = self.copy_at(run), min(self.copies)
        if run <= first or not _starts_with(then, before := self.copy_at(run - 1)):
            return then  # type: ignore[no-any-return]
        own, earlier = then[len(before) :], self.copies[first]
        if first != BEFORE_ALL:  # The run that it was first seen after is taken to have added as many.
            earlier = earlier[: max(len(earlier) - len(own), 0)]
        return [*earlier, *own]

    def _write(self, items: list[Any]) -> None:
        self.holder.clear()
        (self.holder.update if isinstance(self.holder, set) else self.holder.extend)(items)


def _starts_with(items: list[Any], start: Any) -> bool:
    return len(items) >= len(start) and all(map(operator.is_, items, start))


def _without(items: list[Any], others: Any) -> list[Any]:
    """By identity, and once for each of `others`."""
    counts, kept = collections.Counter(map(id, others)), []
    for item in items:
        counts[id(item)] -= 1
        if counts[id(item)] < 0:
            kept.append(item)
    return kept
