"""The device of the `on_*.py` files: a GPU if there is one, or else the stand-in. Load it as a pytest plugin."""

import contextlib
import warnings

import pytest
import torch

if torch.cuda.is_available():
    DEVICE, standin = "cuda", None
else:
    from tests.device import standin

    DEVICE = "sim"

ONLY_STAND_IN = pytest.mark.skipif(standin is None, reason="needs the stand-in")


@contextlib.contextmanager
def waits():
    """A list that grows with each wait for the device."""
    if standin:
        standin.reads.clear()
        yield standin.reads
        return
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", "called a synchronizing")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield seen
        finally:
            torch.cuda.set_sync_debug_mode("default")
