"""fshard's side of a comparison."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fshard import optim
from fshard.core import Mesh, recorder
from fshard.interop.nn.functional import Apply, from_module
from fshard.interop.nn.run import Tensors
from fshard.interop.nn.state import BUFFER
from fshard.plan.schedule import Schedule
from fshard.sharding import Tree
from fshard.sharding.gather import from_local, gather
from fshard.sharding.shard import shard
from fshard.testing.batches import Observation, StepData, rows, scalar, substituted
from fshard.testing.models import Loss, Objective, blocks_of, evaluating
from fshard.testing.options import Options
from fshard.testing.report import Event
from fshard.testing.sync import RunnerError, attempt, from_each_rank
from fshard.transforms.accumulate import accumulate
from fshard.transforms.cast import cast
from fshard.transforms.fsdp import fsdp
from fshard.transforms.grad import value_and_grad
from fshard.transforms.jit import Jitted, jit
from fshard.transforms.offload import offload, to_disk, to_host
from fshard.utils import USE_LAZY, FshardError, listing, torch_compat

_PREFIX = "model."


class FshardRunner:
    """Trains as a user of fshard would. `folder` is for offload to disk."""

    def __init__(
        self, model: nn.Module, loss: Loss, mesh: Mesh, options: Options, folder: str
    ) -> None:
        self._mesh, self._options, self._jit = mesh, options, options.jit is not False
        self.collectives: tuple[Event, ...] | None = None
        self.notes: list[str] = []

        objective = Objective(model, loss, options.dtype)
        classes = {type(block) for block in blocks_of(model, options).values() if options.remat}
        apply, *trees = from_module(objective, remat=classes)
        params, frozen, self._buffers = (_renamed(tree, str.removeprefix) for tree in trees)
        self._buffer_names = set(self._buffers) | {
            f"{path}.{name}".lstrip(".")
            for path, part in model.named_modules()
            for name, x in torch_compat.module_tables(part)[1].items()
            if x is None
        }
        weights = shard(params | frozen, mesh)
        if options.offload:
            weights = to_host(weights) if options.offload == "host" else to_disk(weights, folder)
        self._params = {name: weights[name] for name in params}
        self._frozen = {name: weights[name] for name in frozen}
        self._optimizer = options.our_optimizer()
        self._moments = self._optimizer.init(self._params)

        kept = 0 if options.reshard else math.inf
        schedule = Schedule(prefetch=options.prefetch, keep_bytes=kept)
        self._loss = _sharded(apply, options, schedule)
        self._planned = jit(self._step, donate=(0, 1), schedule=schedule, compile=options.compile)
        with evaluating(objective):
            self._evaluation = _sharded(from_module(objective)[0], options, schedule)
        self._planned_evaluation = jit(self._evaluation, schedule=schedule)

    def evaluate(self, feed: StepData) -> Observation:
        args = self._params | self._frozen, self._buffers, feed.batch(self._mesh.rank)
        with torch.no_grad():
            value, _ = self._run(self._evaluation, self._planned_evaluation, feed, args)
        values = from_each_rank(self._mesh, "the loss", float(value))
        return {"evaluation loss": scalar(sum(values) / len(values))}

    def step(self, feed: StepData) -> Observation:
        batch = feed.batch(self._mesh.rank)
        inputs = {path: x.clone() for path, x in feed.inputs(batch).items()}
        args = self._params, self._moments, self._frozen, self._buffers, inputs, batch
        self._params, self._moments, self._buffers, value, grads, input_grads, norm = self._run(
            self._step, self._planned, feed, args
        )
        return {
            "loss": scalar(value),
            "input gradient": input_grads,
            "gradient": gather(grads),
            "gradient norm": {} if norm is None else scalar(norm),
            "parameter": gather(self._params | self._frozen),
            "buffer": {
                name.removesuffix(BUFFER): x
                for name, x in self._buffers.items()
                if x is not None and (name in self._buffer_names or name.endswith(BUFFER))
            },
        }

    def adopt(self, weights: Tensors) -> None:
        self._params = {
            name: from_local(x.layout.local_view(weights[name]).clone(), x)
            for name, x in self._params.items()
        }

    def _run(
        self, f: Callable[..., Any], planned: Jitted[..., Any], feed: StepData, args: Any
    ) -> Any:
        if self._jit:
            with feed.seeded(self._mesh.rank):  # A recording that is refused may have drawn.
                self._plan(planned, args)
        with feed.seeded(self._mesh.rank):
            return (planned if self._jit else f)(*args)

    def _plan(self, planned: Jitted[..., Any], args: Any) -> None:
        """Lists the collectives, or gives up `jit` on all ranks if that is allowed and needed."""

        def listed() -> tuple[Event, ...]:
            found = planned.plan(*args).collectives
            return tuple(Event(one.kind, one.nbytes, listing(one.paths, 3)) for one in found)

        if self._options.jit or self._options.compile:
            self.collectives = listed()
            return
        try:
            self.collectives = attempt(self._mesh, listed)
            if len(set(from_each_rank(self._mesh, "the plan", self.collectives))) == 1:
                return
            reason = "the ranks use different weights."
        except RunnerError as error:
            reason = str(error)
        self._jit, self.collectives = False, None
        self.notes.append(
            "fshard ran without jit, with lazy gathering, so its collectives are not listed: "
            + reason.replace(USE_LAZY, "").strip()
        )

    def _step(
        self, params: Tree, moments: Tree, frozen: Tree, buffers: Tree, inputs: Tree, batch: Tree
    ) -> Any:
        options = self._options
        if options.microbatches > 1 or options.weight is not None:
            buffers = {name: x.clone() if torch.is_tensor(x) else x for name, x in buffers.items()}
            value, grads = self._accumulated((params, inputs), batch, frozen, buffers)
        else:

            def loss(wrt: Tree) -> Any:
                given = substituted(batch, {path: x.clone() for path, x in wrt[1].items()})
                return self._loss(wrt[0] | frozen, buffers, given)

            (value, changed), grads = value_and_grad(loss, has_aux=True)((params, inputs))
            buffers = buffers | changed
        clipped, norm = grads[0], None
        if options.clip is not None:
            clipped, norm = optim.clip_by_global_norm(clipped, options.clip)
        return *self._optimizer.step(params, clipped, moments), buffers, value, *grads, norm

    def _accumulated(self, wrt: Tree, batch: Tree, frozen: Tree, buffers: Tensors) -> Any:
        """Updates `buffers` in place, so that each microbatch sees the one before's updates."""

        def loss(wrt: Tree, numbered: Tree) -> Tensor:
            (params, inputs), (piece, numbers) = wrt, numbered
            parts = {path: x[numbers] if x.ndim else x.clone() for path, x in inputs.items()}
            value, changed = self._loss(params | frozen, buffers, substituted(piece, parts))
            for name, x in changed.items():
                if recorder.get() is None:
                    buffers[name] = x.detach() if torch.is_tensor(x) else x
                elif torch.is_tensor(x) and getattr(buffers.get(name), "shape", None) == x.shape:
                    buffers[name].copy_(x.detach())
                else:
                    raise FshardError(f"Under jit, {name} cannot pass between microbatches.")
            return value  # type: ignore[no-any-return]

        given = self._options.weight
        weight = None if given is None else lambda numbered: given(numbered[0])
        f = accumulate(loss, self._options.microbatches, weight=weight, reduce=self._options.reduce)
        return f(wrt, (batch, torch.arange(rows(batch), device=self._mesh.device)))


def _sharded(apply: Apply, options: Options, schedule: Schedule) -> Callable[..., Any]:
    """The loss and the changed buffers, as a function of sharded weights, buffers and a batch."""

    def loss(weights: Tensors, buffers: Tensors, batch: Tree) -> tuple[Tensor, Tensors]:
        value, changed = apply(_renamed(weights, _prefixed), _renamed(buffers, _prefixed), batch)
        wide = value.to(torch.promote_types(value.dtype, torch.float32))
        return wide, _renamed(changed, str.removeprefix)

    lazy = options.jit is not False and schedule  # It takes effect if jit has to be given up.
    if options.dtype is None:
        f = fsdp(loss, lazy=lazy)
    elif options.narrow_reduce:
        f = cast(fsdp(loss, lazy=lazy), options.dtype)
    else:
        f = fsdp(cast(loss, options.dtype), lazy=lazy)
    return offload(f) if options.offload else f


def _prefixed(name: str, prefix: str) -> str:
    return prefix + name


def _renamed(tree: Tensors, rename: Callable[[str, str], str]) -> Tensors:
    """Between the model's names and those of the `Objective` around it."""
    return {rename(name, _PREFIX): x for name, x in tree.items()}
