"""fshard's side of a comparison."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fshard import optim
from fshard.core.context import recorder
from fshard.core.mesh import Mesh
from fshard.interop.nn.functional import Apply, from_module
from fshard.interop.nn.run import Tensors
from fshard.interop.nn.state import BUFFER
from fshard.plan.schedule import Schedule
from fshard.sharding.collectives import pmean
from fshard.sharding.gather import from_local, gather
from fshard.sharding.pytree import Tree
from fshard.sharding.shard import shard
from fshard.sharding.sharded import Sharded
from fshard.testing.batches import Observation, StepData, rows, scalar, substituted
from fshard.testing.models import Loss, Objective, Watch, blocks_of, evaluating
from fshard.testing.optimizer_spec import OptimizerSpec
from fshard.testing.options import Options
from fshard.testing.report import Event
from fshard.testing.runners.setups import SetupError
from fshard.testing.sync import RunnerError, attempt, from_each_rank
from fshard.transforms.accumulate import accumulate
from fshard.transforms.cast import cast
from fshard.transforms.fsdp import fsdp
from fshard.transforms.grad import value_and_grad
from fshard.transforms.jit import Jitted, jit
from fshard.transforms.offload import offload, to_disk, to_host
from fshard.utils import torch_compat
from fshard.utils.errors import CannotRecordError, FshardError, listing


class FshardRunner:
    """Trains as a user of fshard would. `folder` is for offload to disk."""

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        mesh: Mesh,
        options: Options,
        folder: str,
        spec: OptimizerSpec | None,
    ) -> None:
        self._mesh, self._options, self._jit = mesh, options, options.jit is not False
        self._spec, self._user_loss = spec, loss
        self._watch: Watch = lambda model: contextlib.nullcontext()
        self.collectives: tuple[Event, ...] | None = None
        self.notes: list[str] = []

        apply, params, frozen, self._buffers = _functional(model, mesh, options)
        self._buffer_names = set(self._buffers) | {
            f"{path}.{name}".lstrip(".")
            for path, part in model.named_modules()
            for name, x in torch_compat.module_tables(part)[1].items()
            if x is None
        }
        weights = params | frozen
        if options.offload:
            weights = to_host(weights) if options.offload == "host" else to_disk(weights, folder)
        self._params = {name: weights[name] for name in params}
        self._frozen = {name: weights[name] for name in frozen}

        kept = 0 if options.reshard else math.inf
        self._schedule = Schedule(prefetch=options.prefetch, keep_bytes=kept)
        self._loss = _sharded(apply, self._train, options, self._schedule)
        self._evaluation = _sharded(apply, self._evaluate, options, self._schedule)
        self._planned_evaluation = jit(self._evaluation, schedule=self._schedule)
        self._use(spec.for_fshard() if spec else options.our_optimizer())
        self._moments = self._optimizer.init(self._params)

    def follow(self, spec: OptimizerSpec) -> None:
        if spec != self._spec:
            self._spec = spec
            self._use(spec.for_fshard())

    def _use(self, optimizer: optim.Optimizer) -> None:
        self._optimizer, compiled = optimizer, self._options.compile
        self._planned = jit(self._step, donate=(0, 1), schedule=self._schedule, compile=compiled)

    def _train(self, module: nn.Module, batch: Tree) -> Any:
        with self._watch(module):
            return Objective(module, self._user_loss, self._options.dtype)(batch)

    def _evaluate(self, module: nn.Module, batch: Tree) -> Any:
        with evaluating(module):
            return self._train(module, batch)

    def watched_step(self, feed: StepData, watch: Watch) -> None:
        """The last thing that this runner does."""
        self._watch, self._jit = watch, False
        self.step(feed)

    def has_plain_cotangents(self) -> bool:
        """Whether backward passes through each module what it does in plain PyTorch."""
        accumulates = self._options.microbatches > 1 or self._options.weight is not None
        return not accumulates and self._options.ours is None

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
        if feed.sharing.size > 1:  # Each of those ranks holds its own share of the cotangent.
            input_grads = {path: pmean(x, feed.sharing) for path, x in input_grads.items()}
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
        self._params = _holding(self._params, weights)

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

        def listed() -> list[tuple[str, tuple[str, ...]]]:
            try:
                found = planned.plan(*args).collectives
            except CannotRecordError as error:  # Its remedy is for those who call jit themselves.
                raise FshardError(error.cause) from error
            self.collectives = tuple(
                Event(one.kind, one.nbytes, listing(one.paths, 3), one.sent_bytes) for one in found
            )
            return [(one.kind, one.paths) for one in found]

        if self._options.jit or self._options.compile:
            listed()
            return
        try:
            order = attempt(self._mesh, listed)
            if all(other == order for other in from_each_rank(self._mesh, "the plan", order)):
                return
            reason = "the ranks use different weights."
        except RunnerError as error:
            reason = str(error)
        self._jit, self.collectives = False, None
        self.notes.append(
            "fshard ran without jit, with lazy gathering, so its collectives are not listed: "
            + reason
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


def _functional(model: nn.Module, mesh: Mesh, options: Options) -> tuple[Any, ...]:
    """`apply, params, frozen, buffers`, sharded, and with the values of `model`."""
    if options.ours is None:
        classes = {type(block) for block in blocks_of(model, options).values() if options.remat}
        apply, params, frozen, buffers = from_module(model, remat=classes)
        weights = shard(params | frozen, mesh)
    else:
        values = {name: x.detach().clone() for name, x in model.named_parameters()}
        apply, params, frozen, buffers = _checked(options.ours(model), values)
        weights = _holding(params | frozen, values)
    return apply, *({name: weights[name] for name in tree} for tree in (params, frozen)), buffers


def _checked(made: Any, values: Tensors) -> Any:
    remedy = "Return apply, params, frozen, buffers for this model, as from_pretrained does."
    if not isinstance(made, tuple) or len(made) != 4 or not hasattr(made[0], "method"):
        raise SetupError(f"`ours` returned a {type(made).__name__} of another form. {remedy}")
    found = {(k, x.shape, x.dtype) for k, x in (made[1] | made[2]).items() if type(x) is Sharded}
    if other := found ^ {(name, x.shape, x.dtype) for name, x in values.items()}:
        raise SetupError(
            f"`ours` has no Sharded with the name, shape and dtype of the model's "
            f"{min(x[0] for x in other)}. {remedy}"
        )
    return made


def _holding(like: dict[str, Sharded], values: Tensors) -> dict[str, Any]:
    return {
        name: from_local(x.layout.local_view(values[name]).clone(), x) for name, x in like.items()
    }


def _sharded(
    apply: Apply, objective: Callable[..., Any], options: Options, schedule: Schedule
) -> Callable[..., Any]:
    """The loss and the changed buffers, as a function of sharded weights, buffers and a batch."""
    call = apply.method(objective)

    def loss(weights: Tensors, buffers: Tensors, batch: Tree) -> tuple[Tensor, Tensors]:
        value, changed = call(weights, buffers, batch)
        return value.to(torch.promote_types(value.dtype, torch.float32)), changed

    lazy = options.jit is not False and schedule  # It takes effect if jit has to be given up.
    sharded = functools.partial(fsdp, local=getattr(apply, "local", ()), lazy=lazy)
    if options.dtype is None:
        f = sharded(loss)
    elif options.narrow_reduce:
        f = cast(sharded(loss), options.dtype)
    else:
        f = sharded(cast(loss, options.dtype))
    return offload(f) if options.offload else f
