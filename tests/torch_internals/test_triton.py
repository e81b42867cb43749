"""Torch's analysis of what a Triton kernel writes to. It needs no GPU."""

import inspect
import types

import pytest
import torch
from torch._higher_order_ops import triton_kernel_wrap
from torch.overrides import TorchFunctionMode

from torchrules._torch.triton_kernels import only_reads


def test_the_analysis_is_where_it_was():
    found = vars(triton_kernel_wrap)
    analyse = found.get("identify_mutated_tensors") or found["identify_accessed_tensors"]
    assert list(inspect.signature(analyse).parameters) == ["kernel", "kwargs", "tma_descriptor_metadata"]
    assert "identify_mutated_tensors" in found or "read_writes" in found["TensorAccesses"].__annotations__
    assert triton_kernel_wrap.log.name == "torch._dynamo"


def test_nothing_is_known_outside_a_launch():
    assert not only_reads(torch.ones(3))


@pytest.mark.parametrize(("out", "expected"), [("new", {"x", "grad"}), ("grad", {"x"}), ("x", {"grad"})])
def test_what_a_launch_only_reads(out, expected, monkeypatch):
    triton = pytest.importorskip("triton")
    from tests.device import kernels

    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    driver = types.SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: -1, get_current_stream=lambda _: 0
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(kernels.cube_backward, "_do_compile", lambda *_: None)
    tensors, read = {name: torch.ones(3) for name in ("x", "grad", "new")}, set()

    class Asks(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ == "data_ptr" and only_reads(args[0]):
                read.update(name for name, each in tensors.items() if each is args[0])
            return func(*args, **(kwargs or {}))

    with Asks():
        kernels.launch(kernels.cube_backward, tensors["x"], tensors["grad"], tensors[out])
    assert read == expected
