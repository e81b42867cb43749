"""A rule that communicates is never transposed, and no collective changes an argument unseen.

Run as a script, this file is one of two gloo ranks.
"""

import datetime
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import func
from torch.testing import assert_close

from tests.conftest import IS_OLDEST_TORCH
from tests.rule.helpers import UNPROVABLE, compiled
from torchrules import Rule, RuleError, from_function, opaque

IN_PLACE = {
    "all_reduce": lambda x: dist.all_reduce(x),
    "asynchronous": lambda x: dist.all_reduce(x, async_op=True).wait(),
    "the group's method": lambda x: dist.group.WORLD.allreduce([x]).wait(),
    "a view": lambda x: dist.all_reduce(x.view(-1)),
}


def rule_with(forward, **members):
    return type("Mine", (Rule,), {"forward": forward, **members})


def check_all(rank):
    xs = torch.tensor([[0.3, -0.8], [1.7, 0.4]], dtype=torch.float64)

    def gradient(rule, order=1):
        x = xs[rank].clone().requires_grad_()
        value = rule.apply(x * 1).sin()
        for _ in range(order):
            (value,) = torch.autograd.grad(value.sum(), x, create_graph=True)
        return value

    for reduce in IN_PLACE.values():

        def summed(x, reduce=reduce):
            reduce(x := x.clone())
            return x

        for mark in (lambda f: f, opaque):
            there, back = mark(lambda x: summed(x)), mark(lambda grad: summed(grad))
            in_forward = [rule_with(there, vjp=lambda grad: grad), rule_with(there, partials=lambda: 1)]
            for rule in (*in_forward, rule_with(lambda x: x * 1, vjp=back)):
                with pytest.raises(RuleError, match="communicates"):
                    func.jvp(rule.apply, (xs[rank],), (xs[rank],))
                with pytest.raises(RuleError, match="cannot be differentiated"):
                    gradient(rule, 2)
            assert_close(gradient(rule_with(there, vjp=back)), 2 * xs.sum(0).cos())
            both = rule_with(there, vjp=back, jvp=back)
            assert_close(func.jvp(both.apply, (xs[rank],), (xs[rank],))[1], xs.sum(0))
        with pytest.raises(RuleError, match="communicates"):
            gradient(rule_with(lambda x: summed(x), jvp=lambda tangent: summed(tangent)))
        with pytest.raises(RuleError, match="changed `x` in place"):
            gradient(rule_with(lambda x, *, r=reduce: (r(x), x)[1], vjp=lambda grad: grad))
        with pytest.raises(RuleError, match="changed `grad` in place"):
            gradient(rule_with(lambda x: x * 1, vjp=lambda grad, r=reduce: (r(grad), grad)[1]))

    class Summed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: summed(x))
        backward = staticmethod(lambda ctx, grad: grad)

    with pytest.raises(RuleError, match="communicates"):
        func.jvp(from_function(Summed).apply, (xs[rank],), (xs[rank],))
    by_itself = rule_with(lambda x: summed(x), vjp=lambda grad: by_itself.apply(grad))
    assert_close(gradient(by_itself, 2), -4 * xs.sum(0).sin())
    local = rule_with(lambda x: x * dist.get_world_size(), vjp=lambda grad: grad * dist.get_world_size())
    assert_close(func.jvp(local.apply, (xs[rank],), (xs[rank],))[1], 2 * xs[rank])


def summed_over(x, group):
    dist.all_reduce(x, group=group.get_group() if hasattr(group, "get_group") else group)
    return x


def check_groups_and_dtensors(rank):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    xs, mesh = torch.tensor([[0.3, -0.8], [1.7, 0.4]], dtype=torch.float64), init_device_mesh("cpu", (2,))
    alone = [dist.new_group([each]) for each in range(2)][rank]
    for mark in (lambda f: f, opaque):
        reduce = rule_with(
            mark(lambda x, *, group: summed_over(x, group)),
            mutates=("x",),
            output_like=lambda x, *, group: x,
            vjp=mark(lambda grad, group: summed_over(grad.clone(), group)),
        )
        is_traceable = mark is opaque or not IS_OLDEST_TORCH
        for wrap in (lambda f: f, compiled)[: 1 + is_traceable]:
            f = wrap(lambda x, group, rule=reduce: rule.apply(x * 1, group=group).sin().sum())
            for group, slope in (
                (dist.group.WORLD, 2 * xs.sum(0).cos()),
                (alone, xs[rank].cos()),
                (mesh, 2 * xs.sum(0).cos()),
            ):
                x = xs[rank].clone().requires_grad_()
                assert_close(torch.autograd.grad(f(x, group), x)[0], slope)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            reduce.apply(x.exp(), group=alone).sum().backward()

        product = rule_with(
            mark(lambda x, w: UNPROVABLE(x) @ w),
            output_like=lambda x, w: x @ w,
            vjp=mark(lambda grad, x, w: (2 * grad @ w.T, 2 * x.T @ grad)),
        )
        whole = torch.arange(9.0).view(3, 3).sin()  # Its shards are uneven.
        for wrap in (lambda f: f, compiled):
            for placements in ((Shard(0), Replicate()), (Shard(1), Shard(0))):
                x, w = (distribute_tensor(whole, mesh, [each]).requires_grad_() for each in placements)
                out = wrap(product.apply)(x, w).full_tensor()
                found = [each.full_tensor() for each in torch.autograd.grad(out, (x, w), whole)]
                assert_close([out, *found], [whole @ whole, 2 * whole @ whole.T, 2 * whole.T @ whole])


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_on_two_ranks(tmp_path):
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    environment.update({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    command = [sys.executable, __file__, (tmp_path / "store").as_uri()]
    ranks = [
        subprocess.Popen([*command, rank], env=environment, stderr=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    said = [rank.communicate(timeout=200)[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0], said[0]


if __name__ == "__main__":
    rank, timeout = int(sys.argv[2]), datetime.timedelta(seconds=30)
    dist.init_process_group("gloo", init_method=sys.argv[1], rank=rank, world_size=2, timeout=timeout)
    check_all(rank)
    check_groups_and_dtensors(rank)
    dist.destroy_process_group()
