import gc
import sys

import pytest
import torch

pytest_plugins = ["pytester"]

NEEDS_CUDA = pytest.mark.cuda
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
IS_OLDEST_TORCH = torch.__version__ < (2, 11)
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="module")
def older_objects_frozen():
    # Scanning torch's and pytest's objects again and again takes a tenth of the suite's time.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])
def device(request):
    return torch.device(request.param)
