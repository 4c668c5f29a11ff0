"""The four training steps that the benchmarks time, and the loops that take them."""

import time
from collections.abc import Callable
from itertools import cycle, islice
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import abreast
from abreast.recipes.mnist.training import network

DDP_SETTINGS = {"gradient_as_bucket_view": True, "static_graph": True}


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, 256), nn.Parameter(torch.zeros(128, 256))
        layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True)
        self.layers, self.head = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False), nn.Linear(256, 256)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(128), persistent=False)

    def forward(self, tokens):
        return self.head(self.layers(self.tokens(tokens) + self.positions, self.mask, is_causal=True))


def mlp():
    return nn.Sequential(nn.Linear(784, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 10))


def labelled(*shape):
    return lambda count: TensorDataset(torch.randn(count, *shape), torch.randint(10, (count,)))


class Load(NamedTuple):
    model: Callable
    data: Callable
    micro: int
    """Samples a worker."""
    turn: int
    """Steps in about a third of a second."""


LOADS = {
    "linear": Load(lambda: nn.Linear(10, 10), labelled(10), 64, 160),
    "mnist": Load(network, labelled(1, 28, 28), 32, 32),
    "mlp": Load(mlp, labelled(784), 32, 8),
    "transformer": Load(Transformer, lambda count: TensorDataset(*torch.randint(256, (2, count, 128))), 4, 2),
}


def loss_of(model, x, y):
    return F.cross_entropy(model(x).flatten(0, -2), y.flatten())


def adamw(model):
    """At a low rate, so that random labels are not learnt by heart, which ends in denormal numbers."""
    return torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)


def plain_steps(load, model, optimizer, backward=torch.Tensor.backward):
    """It reads shuffled rows by indexing, which is faster than a DataLoader."""
    data = load.data(100 * load.micro)
    for rows in cycle(torch.randperm(len(data)).to(data.tensors[0].device).split(load.micro)):
        backward(loss_of(model, *(tensor.index_select(0, rows) for tensor in data.tensors)))
        optimizer.step()
        optimizer.zero_grad()
        yield


def ddp_steps(load, hook=None, optimizer=adamw, **settings):
    model = nn.parallel.DistributedDataParallel(load.model(), **DDP_SETTINGS, **settings)
    if hook:
        model.register_comm_hook(*hook)
    return plain_steps(load, model, optimizer(model))


def abreast_steps(load, micro_batches=1, size=None, device="cpu", **settings):
    with abreast.start(device=device, **settings) as run:
        model, size = load.model().to(run.device), size or load.micro * micro_batches * run.workers
        run.attach(model=model, optimizer=(optimizer := adamw(model)))
        for batch in run.batches(load.data(100 * size // micro_batches), size=size, micro=load.micro, steps=10**9):
            for x, y in batch:
                batch.backward(loss_of(model, x, y))
            optimizer.step()
            optimizer.zero_grad()
            yield
            # The other contenders' optimizers look like ones that a user forgot to attach, and would be watched.
            run._context.guard._suspects.clear()


def time_turn(steps, length, *, settle=True):
    """Milliseconds a step, on the slowest worker. To settle is to take one step first, which fills the caches."""
    if settle:
        next(steps)
    began = time.perf_counter()
    for _ in islice(steps, length):
        pass
    dist.all_reduce(seconds := torch.tensor(time.perf_counter() - began), dist.ReduceOp.MAX)
    return seconds.item() / length * 1e3


def join_on_gloo(parser):
    dist.init_process_group("gloo")
    if type(dist.group.WORLD) is not dist.ProcessGroup:
        parser.error("The peers are to be measured on Gloo itself. Give `abreast run` the flag --keep-gloo.")
    torch.set_num_threads(1)
