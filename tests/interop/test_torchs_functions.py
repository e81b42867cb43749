"""`from_function` on the Functions with which torch tests its own transforms."""

import pytest
import torch
from torch import func
from torch.testing import assert_close

from torchrules import from_function

pytest.importorskip("expecttest")
database = pytest.importorskip("torch.testing._internal.autograd_function_db")


@pytest.mark.parametrize("info", database.autograd_function_db, ids=lambda info: info.name)
def test_agrees_with_plain_autograd(info, monkeypatch):
    functions = [
        value for value in vars(database).values() if isinstance(value, type(torch.autograd.Function))
    ]
    samples = list(info.sample_inputs("cpu", torch.float64))[:3]
    assert samples
    for sample in samples:

        def call(x, sample=sample):
            out = info.op(x, *sample.args, **sample.kwargs)
            return out[0] if isinstance(out, tuple) else out

        x = sample.input.detach()
        batch = torch.stack([x, 2 * x])
        jacobians = torch.stack([torch.autograd.functional.jacobian(call, example) for example in batch])
        outputs = torch.stack([call(example) for example in batch])
        tangent = func.jvp(call, (x,), (x,))[1] if info.supports_forward_ad else None

        with monkeypatch.context() as patch:
            for function in functions:
                patch.setattr(function, "apply", from_function(function).apply)
            assert_close(func.vmap(call)(batch), outputs)
            assert_close(func.vmap(func.jacrev(call))(batch), jacobians)
            if tangent is not None:
                assert_close(func.jvp(call, (x,), (x,))[1], tangent)
