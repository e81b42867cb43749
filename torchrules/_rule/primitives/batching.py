"""The generated batching rule: a primitive whose three parts each run under vmap."""

from collections.abc import Callable, Sequence

from torch import Tensor

from torchrules._rule.primitives.primitive import Primitive, Seeds
from torchrules._torch import functorch

Dims = Sequence[int | None]
#: Batches tensors along these dimensions.
Wrap = Callable[[Seeds, Dims], list[Tensor]]


def under_vmap(size: int, randomness: str, work: Callable[[Wrap], Seeds]) -> list[tuple[Tensor, int | None]]:
    """The results of `work` inside a new vmap, each with its batch dimension."""
    level = functorch.enter_vmap(size, randomness)

    def wrap(tensors: Seeds, dims: Dims) -> list[Tensor]:
        pairs = zip(tensors, dims)
        return [t if t is None or dim is None else functorch.batch(t, dim, level) for t, dim in pairs]  # type: ignore[misc]

    try:
        return [(t, None) if t is None else functorch.unbatch(t, level) for t in work(wrap)]  # type: ignore[misc]
    finally:
        functorch.exit_vmap()


class Batched(Primitive):
    """`inner` over a batch. Transforms outside the vmap differentiate this, and so still use the rule."""

    def __init__(self, inner: Primitive, in_dims: Dims, size: int, randomness: str) -> None:
        self.inner = inner
        self.in_dims = in_dims
        self.size = size
        self.randomness = randomness
        self.name = inner.name
        self.attach = inner.attach
        self.recompute = inner.recompute
        self.random = inner.random
        self.state = inner.state
        self.run, self.will_differentiate = inner.run, inner.will_differentiate  # type: ignore[method-assign]

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        found = under_vmap(
            self.size, self.randomness, lambda wrap: self.inner.forward(wrap(inputs, self.in_dims))
        )
        self.kept, self.output_count = self.inner.kept, self.inner.output_count
        self.unlinked = self.inner.unlinked
        # Each example's output has a cotangent of its own, so even a shared one is repeated.
        repeated = len(found) if self.recompute else self.output_count
        self.out_dims = [None if dim is None and at >= repeated else 0 for at, (_, dim) in enumerate(found)]
        return [self._laid_out(result, dim, to) for (result, dim), to in zip(found, self.out_dims)]

    def vjp(self, saved: Sequence[Tensor], cotangents: Seeds, needs: Sequence[bool]) -> Seeds:
        found = under_vmap(
            self.size,
            self.randomness,
            lambda wrap: self.inner.vjp(
                wrap(saved, self._saved_dims()), wrap(cotangents, self.out_dims), needs
            ),
        )
        gradients = []
        for (gradient, dim), to in zip(found, self.in_dims):
            if gradient is not None and to is None:
                gradient = gradient * self.size if dim is None else gradient.sum(dim)
            elif gradient is not None:
                gradient = self._laid_out(gradient, dim, to)
            gradients.append(gradient)
        return gradients

    def jvp(self, saved: Sequence[Tensor], tangents: Seeds) -> Seeds:
        found = under_vmap(
            self.size,
            self.randomness,
            lambda wrap: self.inner.jvp(wrap(saved, self._saved_dims()), wrap(tangents, self.in_dims)),
        )
        return [
            None if tangent is None else self._laid_out(tangent, dim, to)
            for (tangent, dim), to in zip(found, self.out_dims)
        ]

    def incidental(self, inputs: Sequence[Tensor], is_checkpointed: bool) -> set[int]:
        return self.inner.incidental(inputs, is_checkpointed)

    def _saved_dims(self) -> Dims:
        dims = [*self.in_dims, *self.out_dims]
        return [dims[index] for index in self.kept]

    def _laid_out(self, tensor: Tensor, dim: int | None, to: int | None) -> Tensor:
        if to is None or dim == to:
            return tensor
        if dim is None:
            return tensor.expand(self.size, *tensor.shape).movedim(0, to).contiguous()
        return tensor.movedim(dim, to)
