"""Correct training under FSDP, on two ranks over loopback, gets no finding of any severity."""

import pytest

from tests.doctor.running import examine_processes

SCRIPT = """
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

def worker(rank):
    dist.init_process_group("gloo", {store!r}, rank=rank, world_size=2)
    torch.manual_seed(0)
    net = {model}
    if {kind!r} == "fsdp2":
        fully_shard(net, mesh=dist.init_device_mesh("cpu", (2,)))
    else:
        net = FullyShardedDataParallel(net, device_id=torch.device("cpu"), use_orig_params=True)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    torch.manual_seed(rank)
    for _ in range(8):
        optimizer.zero_grad()
        (net(torch.randn(8, 4)) - 1).square().mean().backward()
        optimizer.step()
    dist.barrier()

class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(2, 4))

    def forward(self, x):
        return x * self.scale[0] + x.square() * self.scale[1]

if __name__ == "__main__":
    torch.multiprocessing.start_processes(worker, nprocs=2, start_method="fork")
"""


@pytest.mark.parametrize(
    ("kind", "model"),
    [
        # Each rank holds one half of the parameter. The halves start alike, and then rightly part.
        ("fsdp1", "Scaled()"),
        # Attention never calls `out_proj`, whose shards are in no graph and are filled from gathered copies.
        ("fsdp2", "nn.TransformerEncoderLayer(4, 2, 8, dropout=0)"),
    ],
)
def test_shards_are_taken_neither_for_replicas_nor_for_unused_parameters(kind, model, tmp_path):
    path = tmp_path / "train.py"
    path.write_text(SCRIPT.format(store=(tmp_path / "store").as_uri(), kind=kind, model=model))
    assert examine_processes(path).findings == []
