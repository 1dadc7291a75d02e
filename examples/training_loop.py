"""A whole training loop to copy: a DataLoader, batch norm, an EMA, evaluation and resuming.

Run `python training_loop.py FOLDER`, stop it at any time, and run it again. It goes on from its
last checkpoint, even within an epoch, and ends with the weights of a run that was never stopped.

Every row is used once in each epoch. So the last batch is short, and here it leaves all but the
first rank with no rows.
"""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

import fshard
from fshard import optim

Tree = Any  # Dicts of tensors, by name.

BATCH = 16  # Rows in a step, over all ranks.
LEARNING_RATE = 0.02
EMA_DECAY = 0.8
SAVE_EVERY = 3


class State(NamedTuple):
    """All that a step changes."""

    params: Tree
    moments: Tree
    ema: Tree
    buffers: Tree


def make_model() -> nn.Module:
    torch.manual_seed(0)  # Every rank builds the same weights.
    features = [nn.Conv2d(1, 6, 3, bias=False), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*features, nn.Dropout(0.1), nn.Linear(24, 2))


def make_data(rows: int, seed: int) -> TensorDataset:
    """Small noisy images, of which those with label 1 are brighter."""
    labels = torch.arange(rows) % 2
    noise = torch.randn(rows, 1, 4, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(noise + labels.view(-1, 1, 1, 1), labels)


def make_loader(data: Dataset, batches: Iterable[Tensor], mesh: fshard.Mesh) -> DataLoader:
    """Loads this rank's share of each batch of row numbers. All ranks get as many batches."""

    def collate(rows: list[Any]) -> list[Tensor]:
        if rows:
            return default_collate(rows)
        return [column[:0] for column in default_collate([data[0]])]

    shares = [batch.tensor_split(mesh.size)[mesh.rank].tolist() for batch in batches]
    return DataLoader(data, batch_sampler=shares, collate_fn=collate)


def main(mesh: fshard.Mesh, folder: str, epochs: int = 4, rows: int = 65) -> list[float]:
    """Trains, and returns the EMA's loss on held-out data after each epoch."""
    train_data, held_out = make_data(rows, seed=1), make_data(21, seed=2)
    apply, params, _, buffers = fshard.from_module(make_model())
    params = fshard.shard(params, mesh)
    adamw = optim.adamw(LEARNING_RATE)
    state = State(
        params=params,
        moments=adamw.init(params),
        ema=fshard.tree.map(torch.clone, params),
        buffers=fshard.tree.map(lambda x: x.to(mesh.device), buffers),
    )

    def loss(params: Tree, buffers: Tree, x: Tensor, y: Tensor) -> tuple[Tensor, Tree]:
        logits, changed = apply(params, buffers, x)
        return F.cross_entropy(logits, y, reduction="sum"), buffers | changed

    def step(state: State, x: Tensor, y: Tensor) -> State:
        # fshard averages over ranks. To average over rows instead, divide each rank's sum by this.
        mean_rows = fshard.pmean(float(len(y)), mesh)

        def mean_loss(params: Tree) -> tuple[Tensor, Tree]:
            total, buffers = fshard.fsdp(loss)(params, state.buffers, x, y)
            return total / mean_rows, buffers

        def shared(buffer: Tensor) -> Tensor:
            """Keeps batch norm's statistics equal on all ranks, so that they can be saved."""
            if buffer.is_floating_point():
                return fshard.pmean(buffer * (len(y) / mean_rows), mesh)
            return buffer  # The count of batches is equal already.

        grads, buffers = fshard.grad(mean_loss, has_aux=True)(state.params)
        params, moments = adamw.step(state.params, grads, state.moments)
        ema = fshard.tree.map(lambda old, new: old.lerp(new, 1 - EMA_DECAY), state.ema, params)
        return State(params, moments, ema, fshard.tree.map(shared, buffers))

    @torch.no_grad()
    @fshard.fsdp  # Gathers the weights once, for all batches.
    def evaluate(params: Tree, buffers: Tree) -> float:
        total = torch.zeros((), device=mesh.device)
        for x, y in make_loader(held_out, torch.arange(len(held_out)).split(BATCH), mesh):
            logits, _ = apply.eval()(params, buffers, x.to(mesh.device))
            total += F.cross_entropy(logits, y.to(mesh.device), reduction="sum")
        return fshard.psum(total, mesh).item() / len(held_out)

    step = fshard.jit(step, donate=0)
    steps, history = 0, []
    if (Path(folder) / "fshard-manifest.json").exists():
        saved = fshard.load(folder, {"state": state, "steps": 0, "history": []})
        state, steps, history = saved["state"], saved["steps"], saved["history"]

    for epoch in range(len(history), epochs):
        # The order and the dropout follow from the counters, so no generator need be saved.
        order = torch.randperm(len(train_data), generator=torch.Generator().manual_seed(epoch))
        batches = order.split(BATCH)
        done = steps - epoch * len(batches)
        for x, y in make_loader(train_data, batches[done:], mesh):
            torch.manual_seed(steps * mesh.size + mesh.rank)
            state = step(state, x.to(mesh.device), y.to(mesh.device))
            steps += 1
            if steps % SAVE_EVERY == 0:
                fshard.save(folder, {"state": state, "steps": steps, "history": history})
        history.append(evaluate(state.ema, state.buffers))
        fshard.save(folder, {"state": state, "steps": steps, "history": history})
    return history


if __name__ == "__main__":
    history, _ = fshard.launch(main, sys.argv[1] if sys.argv[1:] else "training-loop", ranks=2)
    print("held-out loss by epoch:", *(f"{value:.3f}" for value in history))
