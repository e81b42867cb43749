"""Ways to make a rule and to differentiate it, shared by the tests of soundness."""

import torch
from torch import func
from torch.autograd import forward_ad

import torchrules
from torchrules import Rule

X = torch.tensor([0.3, -0.8, 1.7], dtype=torch.float64)


def rule_with(forward=lambda x: x.sin(), **members):
    return type("Mine", (Rule,), {"forward": forward, **members})


def recomputed(grad, f, x):
    """The `vjp` of `f(x)` for a module, by a transform."""
    return torchrules.vjp(lambda f, x: f(x), f, x)[1](grad)


def by_autograd(grad, f, x):
    """The same as a Function would write it."""
    names, weights = zip(*f.named_parameters())
    with torch.enable_grad():
        *found, dx = torch.autograd.grad(f(x.requires_grad_()), (*weights, x), grad, allow_unused=True)
    return dict(zip(names, found)), dx


def backward(f, x=X):
    x = x.detach().clone().requires_grad_()
    return torch.autograd.grad((f(x) * 1.0).sum(), x)[0]


def forward_mode(f, x=X):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


def double_backward(f, x=X):
    x = x.clone().requires_grad_()
    (first,) = torch.autograd.grad(f(x).sum(), x, create_graph=True)
    return torch.autograd.grad(first.sum() + x.sum(), x)[0] - 1


def dual_backward(f):
    x = X.clone().requires_grad_()
    with forward_ad.dual_level():
        (first,) = torch.autograd.grad(f(forward_ad.make_dual(x, torch.ones_like(x))).sum(), x)
        return forward_ad.unpack_dual(first).tangent


def offloaded(f):
    """`f` under hooks that copy what it saves, as `save_on_cpu` does on a device."""

    def run(*args):
        with torch.autograd.graph.saved_tensors_hooks(lambda each: each.detach().clone(), lambda each: each):
            return f(*args)

    return run


def exported(f):
    model = type("Model", (torch.nn.Module,), {"forward": lambda self, x: f(x)})()
    return torch.export.export(model, (X.clone(),))


def twice(outer, inner):
    return lambda f: outer(inner(lambda x: f(x).sum()))(X).diagonal()


def compiled(f, backend="aot_eager", fullgraph=True, **settings):
    torch.compiler.reset()
    return torch.compile(lambda *args: f(*args), backend=backend, fullgraph=fullgraph, **settings)


#: For a function that acts element by element, each gives its derivative at `X`.
FIRST_ORDER = {
    "backward": backward,
    "forward_ad": forward_mode,
    "jacrev": lambda f: func.jacrev(f)(X).diagonal(),
    "jacfwd": lambda f: func.jacfwd(f)(X).diagonal(),
    "vmap(grad)": lambda f: func.vmap(func.grad(f))(X),
}
SECOND_ORDER = {
    "double backward": double_backward,
    "dual backward": dual_backward,
    "hessian": twice(func.jacfwd, func.jacrev),
    "jacrev(jacrev)": twice(func.jacrev, func.jacrev),
    "jacrev(jacfwd)": twice(func.jacrev, func.jacfwd),
    "jacfwd(jacfwd)": twice(func.jacfwd, func.jacfwd),
    "grad(vmap(grad))": lambda f: func.grad(lambda x: func.vmap(func.grad(f))(x).sum())(X),
}
#: Reverse mode, in each way that a derivative can be reached.
REVERSE = {
    "backward": backward,
    "checkpoint": lambda f: backward(lambda x: torch.utils.checkpoint.checkpoint(f, x, use_reentrant=False)),
    "func.grad": lambda f: func.grad(lambda x: f(x).sum())(X),
    "vmap(grad)": FIRST_ORDER["vmap(grad)"],
    "compile": lambda f: backward(compiled(f, fullgraph=False)),
    "fullgraph": lambda f: backward(compiled(f)),
}
#: Every first-order mode, in graphs too.
MODES = {
    **FIRST_ORDER,
    **{name: REVERSE[name] for name in ("checkpoint", "func.grad", "fullgraph")},
    "grad(vmap)": lambda f: func.grad(lambda x: func.vmap(f)(x).sum())(X),
    "compile(vmap(grad))": lambda f: compiled(func.vmap(func.grad(f)))(X),
    "lowered": lambda f: backward(exported(f).run_decompositions().module()),
}


class Unprovable:
    """Calling one does nothing, but no method that does so can be proved closed."""

    def __call__(self, value=None):
        return value


UNPROVABLE = Unprovable()
