"""Plain PyTorch in one process, on the data of all ranks: a peer, and the others' reference."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fshard.core.mesh import Mesh
from fshard.interop.nn.run import Tensors
from fshard.interop.nn.state import SCALARS
from fshard.sharding import pytree
from fshard.sharding.pytree import Tree
from fshard.testing.batches import Observation, StepData, moved, rows, same, scalar
from fshard.testing.models import Loss, Objective, Watch, evaluating
from fshard.testing.optimizer_spec import OptimizerSpec
from fshard.testing.options import Options
from fshard.transforms.accumulate import has_rows
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError


class ReferenceRunner:
    """Each rank runs one of these alone, and reads off its own input gradients and buffers.

    It calls the loss once, on the batches joined along dim 0. Where that would be another
    computation, as with dropout or batch norm, it takes each rank's microbatches in turn.
    """

    def __init__(
        self, model: nn.Module, loss: Loss, mesh: Mesh, options: Options, spec: OptimizerSpec | None
    ) -> None:
        self._model, self._mesh, self._options = model, mesh, options
        self._objective = Objective(model, loss, options.dtype)
        self._weights = {name: x.detach().clone() for name, x in model.named_parameters()}
        self._trained = {name: x for name, x in model.named_parameters() if x.requires_grad}
        trained = (self._weights[name] for name in self._trained)
        self._optimizer = (
            spec.for_torch(self._weights) if spec else options.torch_optimizer(trained)
        )
        self._states = [ModuleState(model)] * mesh.size
        self.in_turn: str | None = None
        """Why the batches are not joined."""

    def evaluate(self, feed: StepData) -> Observation:
        self._load_weights()
        total = 0.0
        for rank in range(self._mesh.size):
            self._states[rank].restore()
            with feed.seeded(rank), evaluating(self._model):
                total += float(self._value(feed.batch(rank)))
        return {"evaluation loss": scalar(total / self._mesh.size)}

    def step(self, feed: StepData) -> Observation:
        self._load_weights()
        value, inputs = (None if self.in_turn else self._at_once(feed)) or self._in_turn(feed)
        # A rank's input gradient is that of its own loss, which counts once in `size`.
        scaled = {path: None if g is None else g * self._mesh.size for path, g in inputs.items()}
        grads = moved({name: self._weights[name].grad for name in self._trained}, self._mesh.device)
        clip, norm = self._options.clip, {}
        if clip is not None:
            norm = scalar(nn.utils.clip_grad_norm_(self._weights.values(), clip))
        self._optimizer.step()
        return {
            "loss": scalar(value),
            "input gradient": scaled,
            "gradient": grads,
            "gradient norm": norm,
            "parameter": moved(self._weights, self._mesh.device),
            "buffer": self._buffers_of(self._mesh.rank),
        }

    def run_alone(self, feed: StepData, watch: Watch) -> None:
        """Forward and backward on this rank's batch, as a peer's rank runs them."""
        self._load_weights()
        self._states[self._mesh.rank].restore()
        pieces = feed.pieces(feed.tracked(feed.batch(self._mesh.rank))[0])
        with feed.seeded(self._mesh.rank), watch(self._model):
            for piece, share in zip(pieces, feed.shares(), strict=True):
                self._backward(piece, share)

    def follow(self, spec: OptimizerSpec) -> None:
        for group, settings in zip(self._optimizer.param_groups, spec.settings, strict=True):
            group.update(settings)

    def adopt(self, weights: Tensors) -> None:
        for name, x in self._weights.items():
            x.copy_(weights[name])

    def _at_once(self, feed: StepData) -> tuple[float, dict[str, Any]] | None:
        full = _joined([feed.batch(rank) for rank in range(self._mesh.size)])
        if full is None:
            self.in_turn = "the batches cannot be joined along dim 0"
            return None
        self._zero_grad()
        before = self._buffers_of(0)
        snapshot, (batch, inputs) = ModuleState(self._model), feed.tracked(full)
        self.in_turn = "the loss raises on the joined batch"
        with contextlib.suppress(Exception), feed.seeded(0) as has_drawn:
            value = self._backward(batch, 1)
            after = dict(self._model.named_buffers())
            self.in_turn = "the model draws random numbers" if has_drawn() else None
            if any(name not in before or not x.equal(before[name]) for name, x in after.items()):
                self.in_turn = "the model updates its buffers"
            elif not snapshot.has_same_values(ModuleState(self._model)):
                self.in_turn = "the model updates its attributes"
            if not all(map(has_rows, inputs.values())):
                self.in_turn = "a floating input has no rows"
        if self.in_turn:
            return None
        counts = [rows(batch) for batch in feed.batches]
        return value, {
            path: None if x.grad is None else x.grad.split(counts)[self._mesh.rank]
            for path, x in inputs.items()
        }

    def _in_turn(self, feed: StepData) -> tuple[float, dict[str, Any]]:
        self._zero_grad()
        weights, value, grads = feed.weights(), 0.0, []
        total = sum(map(sum, weights))
        for rank in range(self._mesh.size):
            self._states[rank].restore()
            batch, inputs = feed.tracked(feed.batch(rank))
            with feed.seeded(rank):
                for piece, weight in zip(feed.pieces(batch), weights[rank], strict=True):
                    value += self._backward(piece, weight / total) if weight else 0
            self._states[rank] = ModuleState(self._model)
            grads.append({path: x.grad for path, x in inputs.items()})
        return value, grads[self._mesh.rank]

    def _zero_grad(self) -> None:
        for x in self._weights.values():
            x.grad = None

    def _backward(self, batch: Tree, share: float) -> float:
        self._model.zero_grad()
        value = self._value(batch).double() * share
        value.backward()
        for name, x in self._trained.items():
            if x.grad is not None:
                kept = self._weights[name]
                grad = x.grad.to_dense().to(kept.dtype)
                kept.grad = grad if kept.grad is None else kept.grad + grad
        return value.item()

    def _value(self, batch: Tree) -> Tensor:
        value = self._objective(batch)
        if not isinstance(value, Tensor) or value.ndim:
            found = (
                f"shape {tuple(value.shape)}" if torch.is_tensor(value) else type(value).__name__
            )
            raise FshardError(f"loss returned {found}. Return one scalar tensor.")
        return value

    def _load_weights(self) -> None:
        """Gives the model the stored weights, rounded. Batch norm takes them in its own dtype."""
        for name, x in self._model.named_parameters():
            stored = self._weights[name]
            narrow = self._options.dtype if stored.is_floating_point() else None
            owner = self._model.get_submodule(name.rpartition(".")[0])
            like = getattr(owner, "running_mean", None)
            rounded = stored.to(narrow or stored.dtype, copy=True)
            x.data = rounded if like is None else rounded.to(like.dtype)

    def _buffers_of(self, rank: int) -> Tensors:
        self._states[rank].restore()
        return {name: x.detach().clone() for name, x in self._model.named_buffers()}


def _joined(batches: Sequence[Tree]) -> Tree | None:
    """The batches as one, if they differ only in their rows."""
    flat = [pytree.flatten(batch) for batch in batches]
    structure, counts, leaves = flat[0][1], list(map(rows, batches)), []
    if any(other != structure for _, other in flat):
        return None
    for column in zip(*(found for found, _ in flat), strict=True):
        first = column[0]
        if all(map(has_rows, column)):
            if [x.shape for x in column] != [(count, *first.shape[1:]) for count in counts]:
                return None
            first = torch.cat(column)
        elif not all(same(first, x) for x in column):
            return None
        leaves.append(first)
    return structure.unflatten(leaves)


Table = dict[str, Any]


class ModuleState:
    """A copy of a module's buffers and plain attributes, so that it can play each rank in turn."""

    def __init__(self, module: nn.Module) -> None:
        self._tables = list(_tables(module))
        self._saved = _copied([_entries(table) for table in self._tables])

    def restore(self) -> None:
        for table, saved in zip(self._tables, _copied(self._saved), strict=True):
            for name in _entries(table).keys() - saved.keys():
                del table[name]
            table.update(saved)

    def has_same_values(self, other: "ModuleState") -> bool:
        def same(a: Any, b: Any) -> bool:
            if isinstance(a, Tensor):
                return isinstance(b, Tensor) and a.device == b.device and a.equal(b)
            return not isinstance(b, Tensor) and a == b

        return len(self._saved) == len(other._saved) and all(
            a.keys() == b.keys() and all(same(a[name], b[name]) for name in a)
            for a, b in zip(self._saved, other._saved, strict=True)
        )


def _tables(module: nn.Module) -> Iterator[Table]:
    for part in module.modules():
        yield from (vars(part), torch_compat.module_tables(part)[1])


def _entries(table: Table) -> Table:
    ours = torch_compat.module_attributes()
    found = {name: x for name, x in table.items() if isinstance(x, (*SCALARS, Tensor))}
    return {k: x for k, x in found.items() if k not in ours and not isinstance(x, nn.Parameter)}


def _copied(tables: list[Table]) -> list[Table]:
    """Names that share a tensor share its copy."""
    tensors = {id(x): x for table in tables for x in table.values() if isinstance(x, Tensor)}
    copies = {key: x.detach().clone() for key, x in tensors.items()}
    return [{name: copies.get(id(x), x) for name, x in table.items()} for table in tables]
