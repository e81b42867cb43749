"""What a Rule costs beside the same derivative written by hand."""

import numpy as np
import torch
from torch import func
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

from benchmarks.contenders import (
    Classic,
    ClassicKept,
    ClassicProduct,
    ClassicSin,
    ClassicWithHelper,
    Complete,
    Kept,
    OpaqueSin,
    Pair,
    Product,
    Recomputed,
    Softplus,
    SoftplusJvp,
    SoftplusVjp,
    SoftplusWithOption,
    Watched,
    custom_op,
    softplus,
)
from benchmarks.timing import Row, compare, interleaved, print_table


def trained(function, x, *parameters):
    ones = torch.ones_like(x)
    x = x.detach().requires_grad_()
    leaves = x, *parameters

    def step():
        for leaf in leaves:
            leaf.grad = None
        function(x).backward(ones)

    return step


def peak_bytes(step, device):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        step()
    events = [event for event in profiled.profiler.kineto_results.events() if event.name() == "[memory]"]
    events = sorted(
        (e for e in events if e.device_type().name.lower() == device.type), key=lambda e: e.start_ns()
    )
    return int(np.cumsum([event.nbytes() for event in events]).max())


def eager_rows(device):
    small, large = torch.randn(16, device=device), torch.randn(1_000_000, device=device)
    peers = {
        "rule": Softplus.apply,
        "classic Function": Classic.apply,
        "`setup_context` Function": Complete.apply,
        "`custom_op`": custom_op,
        "native op": softplus,
    }
    rounds = interleaved({name: trained(f, small) for name, f in peers.items()}, 4)
    for peer, target in zip(list(peers)[1:], (1.15, 0.8, 0.8, None)):
        yield compare("forward + backward, 16 elements", rounds, peer, target)

    rounds = interleaved(
        {"rule": trained(Watched.apply, small), "classic Function": trained(ClassicWithHelper.apply, small)},
        4,
    )
    yield compare("forward + backward, 16 elements, both methods watched", rounds, "classic Function", 1.5)

    names = ("rule", "classic Function", "native op")
    rounds = interleaved({name: trained(peers[name], large) for name in names}, 4)
    peaks = {name: peak_bytes(trained(peers[name], large), device) for name in names}
    for peer, target in zip(names[1:], (1.03, None)):
        yield compare("forward + backward, 1M elements", rounds, peer, target)
        yield Row(
            "its peak memory",
            peer,
            peaks["rule"] / peaks[peer],
            target,
            f"{peaks['rule'] / 1e6:.0f} / {peaks[peer] / 1e6:.0f} MB",
        )

    for work, mode in (
        ("`apply`, nothing needs a gradient", torch.enable_grad),
        ("`apply` in `inference_mode`", torch.inference_mode),
    ):
        with mode():
            x = small * 1
            rounds = interleaved({name: lambda f=peers[name], x=x: f(x) for name in names[:2]})
        yield compare(work, rounds, "classic Function", 1.0)


def other_kinds_rows(device):
    """Rules that do more for their author than the classic Function beside them does."""
    x = torch.randn(16, device=device)
    y = torch.randn_like(x).requires_grad_()
    kinds = {
        "with `vjp` in place of `partials`": (SoftplusVjp.apply, Classic.apply, 1.15),
        "with a residual": (Kept.apply, ClassicKept.apply, None),
        "with a dataclass of two tensors as input": (
            lambda x: Product.apply(Pair(x, y)),
            lambda x: ClassicProduct.apply(x, y),
            1.8,
        ),
        "with an option, in a checkpoint": (
            lambda x: checkpoint(SoftplusWithOption.apply, x, use_reentrant=False),
            lambda x: checkpoint(Classic.apply, x, use_reentrant=False),
            None,
        ),
        "with only `jvp` written": (SoftplusJvp.apply, Classic.apply, 2.0),
    }
    for kind, (ours, theirs, target) in kinds.items():
        rounds = interleaved({"rule": trained(ours, x, y), "classic Function": trained(theirs, x, y)})
        yield compare(f"forward + backward, 16 elements, {kind}", rounds, "classic Function", target)
    with torch.autocast(device.type):
        rounds = interleaved(
            {"rule": trained(Softplus.apply, x), "classic Function": trained(Classic.apply, x)}
        )
    yield compare("forward + backward, 16 elements, under autocast", rounds, "classic Function", None)
    peers = {"rule": SoftplusVjp.apply, "Function with all its rules": Complete.apply}
    rounds = interleaved({name: lambda f=f: func.jvp(f, (x,), (x,)) for name, f in peers.items()})
    yield compare("`jvp`, 16 elements, with only `vjp` written", rounds, "Function with all its rules", None)


def opaque_rows(device):
    for size, count, target in (("16", 16, None), ("1M", 1_000_000, 1.25)) if device.type == "cpu" else ():
        x = torch.randn(count)
        rounds = interleaved(
            {"rule": trained(OpaqueSin.apply, x), "classic Function": trained(ClassicSin.apply, x)}
        )
        work = f"forward + backward, {size} elements, with an opaque NumPy `forward`"
        yield compare(work, rounds, "classic Function", target)


def kernel_rows(device):
    if device.type != "cuda":
        return
    from benchmarks import kernels

    kinds = {"Triton kernels": kernels.launch, "kernels that need checksums": kernels.launch_by_address}
    for kind, launch in kinds.items():
        for size, count in (("16", 16), ("256M", 1 << 28)):
            x = torch.randn(count, device=device)
            rounds = interleaved({name: trained(f, x) for name, f in kernels.contenders(launch).items()})
            yield compare(
                f"forward + backward, {size} elements, opaque {kind}", rounds, "classic Function", None
            )


def module_rows(device):
    nn = torch.nn
    mlp = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)).to(device)
    x = torch.randn(64, 64, device=device)
    peers = {
        "rule": lambda x: Recomputed.apply(mlp, x),
        "non-reentrant `checkpoint`": lambda x: checkpoint(mlp, x, use_reentrant=False),
    }
    rounds = interleaved({name: trained(f, x, *mlp.parameters()) for name, f in peers.items()})
    work = "a 64-wide MLP as input, batch 64, recomputed with `torchrules.vjp`"
    yield compare(work, rounds, "non-reentrant `checkpoint`", 1.5)


def transform_rows(device):
    x, batch = torch.randn(16, device=device), torch.randn(8, 16, device=device)
    transforms = {
        "`vmap(grad(f))`": lambda f: func.vmap(func.grad(lambda x: f(x).sum()))(batch),
        "`jacrev`": lambda f: func.jacrev(f)(x),
        "`jvp`": lambda f: func.jvp(f, (x,), (x,)),
    }
    peers = {"rule": Softplus.apply, "Function with all its rules": Complete.apply}
    for work, transform in transforms.items():
        rounds = interleaved({name: lambda f=f, run=transform: run(f) for name, f in peers.items()})
        yield compare(
            f"{work}, 16 elements", rounds, "Function with all its rules", 0.6 if "vmap" in work else 0.7
        )

    if device.type == "cpu":
        rows = torch.randn(1000, 4)
        mapped = func.vmap(OpaqueSin.apply)
        rounds = interleaved(
            {
                "rule": lambda: mapped(rows),
                "Python loop": lambda: torch.stack([OpaqueSin.apply(row) for row in rows]),
            }
        )
        yield compare("`vmap` of an opaque elementwise rule, batch 1,000", rounds, "Python loop", 0.05)


def transposition_rows(device):
    x, tangent = torch.randn(2, 1_000_000, device=device).unbind()
    x, tangent = x.clone(), tangent.clone()

    def pushed(rule, wrap):
        push = wrap(lambda x, tangent: func.jvp(rule.apply, (x,), (tangent,)))
        return lambda: push(x, tangent)

    def pulled(rule, wrap):
        return trained(wrap(lambda x: rule.apply(x)), x)

    directions = (
        ("jvp from `vjp`", pushed, SoftplusVjp, SoftplusJvp),
        ("vjp from `jvp`", pulled, SoftplusJvp, SoftplusVjp),
    )
    for how, wrap, target in (("eager", lambda f: f, 1.5), ("compiled", torch.compile(fullgraph=True), 1.05)):
        for work, run, derived, written in directions:
            rounds = interleaved(
                {"rule": run(derived, wrap), "that direction written": run(written, wrap)}, 3
            )
            yield compare(f"{work}, 1M elements, {how}", rounds, "that direction written", target)


def compiled_rows(device):
    layers = torch.nn.ModuleList(torch.nn.Linear(256, 256, device=device) for _ in range(4))
    x = torch.randn(256, 256, device=device)

    def step_with(activation):
        def model(x):
            for layer in layers:
                x = activation(layer(x))
            return x

        return trained(torch.compile(model, fullgraph=True), x)

    rounds = interleaved({"rule": step_with(Softplus.apply), "plain torch ops": step_with(softplus)}, 10)
    yield compare("training step of a compiled 4-layer MLP", rounds, "plain torch ops", 1.03)


def main(device="cpu"):
    groups = (
        eager_rows,
        other_kinds_rows,
        opaque_rows,
        kernel_rows,
        module_rows,
        transform_rows,
        transposition_rows,
        compiled_rows,
    )
    print_table(row for group in groups for row in group(torch.device(device)))


if __name__ == "__main__":
    main()
