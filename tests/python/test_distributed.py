"""Two processes under DistributedDataParallel."""

import os

import pytest
import torch
import torch.distributed as dist
from models import MsdNetwork, Products

MODELS = {"msd": lambda: MsdNetwork(4, 2, 3), "products": Products}


def gradients(name, samples, wrap=lambda model: model):
    torch.manual_seed(0)
    model, x = wrap(MODELS[name]()), torch.randn(4, 4, 6, 7)
    model(x[samples]).square().mean().backward()
    return [parameter.grad for parameter in model.parameters()]


def worker(rank, name, library, folder):
    torch.ops.load_library(library)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=(folder / "meeting").as_uri(), rank=rank, world_size=2)
    torch.save(gradients(name, slice(rank, None, 2), torch.nn.parallel.DistributedDataParallel), folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.parametrize("name", MODELS)
def test_two_processes_get_the_gradients_of_one(name, tmp_path):
    library = next(path for path in torch.ops.loaded_libraries if path.endswith("libtch_ops.so"))
    torch.multiprocessing.spawn(worker, (name, library, tmp_path), nprocs=2)
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), gradients(name, slice(None)))
