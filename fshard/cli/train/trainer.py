"""The jitted functions of `fshard train`: the model under the transforms that the flags ask for."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import optree
import torch
import torch.nn.functional as F
from torch import Tensor

import fshard
from fshard import FshardError, Mesh, Sharded, optim
from fshard.cli.llama import Tree, cross_entropy
from fshard.cli.train import models, ranks
from fshard.cli.train.config import Settings
from fshard.cli.train.data import batches
from fshard.cli.train.data.batches import IGNORED, Batch, TokenRows
from fshard.cli.train.messages import in_units
from fshard.cli.train.models import Forward, LanguageModel
from fshard.utils.errors import CannotRecordError, OverBudgetError

_OVER_BUDGET = "Raise it, or use --microbatches, --offload, --host-memory or more --ranks."
_NARROW = {"bf16": torch.bfloat16, "fp16": torch.float16}


class JitOrLazy:
    """Calls jitted functions. One that some rank cannot record runs without `jit`, on all ranks.

    It then gathers its weights lazily, which no plan bounds. So with a `budget` that is an error.
    """

    def __init__(self, mesh: Mesh, say: Callable[[str], None], *, budget: bool) -> None:
        self._mesh, self._say, self._budget = mesh, say, budget
        self._planned: dict[object, bool] = {}

    def __call__(self, jitted: Any, *args: Any) -> Any:
        if jitted not in self._planned:
            cause = self._refusal(jitted, args)
            if cause and self._budget:
                raise FshardError(
                    f"--memory needs a plan, and jit cannot record this model. The cause: {cause} "
                    "Leave out --memory, and save memory with --remat and --microbatches."
                )
            if cause and all(self._planned.values()):
                self._say(
                    "jit cannot record this model, so it runs with lazy gathering. "
                    f"The cause: {cause}"
                )
            self._planned[jitted] = not cause
        return (jitted if self._planned[jitted] else jitted.__wrapped__)(*args)

    def _refusal(self, jitted: Any, args: tuple[Any, ...]) -> str:
        """Why the first rank that has no plan has none."""
        cause = ""
        with ranks.all_or_none(self._mesh):
            try:
                jitted.plan(*args)
            except CannotRecordError as error:
                cause = error.cause
            except RuntimeError as error:  # A fake kernel may refuse what the real one takes.
                cause = repr(error)
            except OverBudgetError as error:
                raise FshardError(
                    f"No plan fits in --memory {error.budget:.0f} ({in_units(error.budget)}). The "
                    f"least that fits is --memory {error.least} ({in_units(error.least)}). "
                    f"{error.cause} {_OVER_BUDGET}"
                ) from None
        return next(filter(None, ranks.gather(self._mesh, cause)), "")


class TrainState(NamedTuple):
    """`moments` is the optimizer's state. `frozen` has the weights that are not trained."""

    params: Tree
    moments: Tree
    frozen: Tree


class StepResult(NamedTuple):
    """A step's loss, gradient norm and fp16 loss scale, which are the same on every rank."""

    loss: float
    norm: float
    scale: float

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.norm)

    @property
    def overflowed(self) -> bool:
        """Whether a smaller loss scale may be all that it needs."""
        return math.isfinite(self.loss) and not math.isfinite(self.norm) and self.scale > 1


class Trainer:
    """Trains, evaluates and samples a model. Its methods take the rows of all ranks together.

    A step is two plans, the gradient and the update, so that leaving out a bad update needs no
    second copy of the state. Each takes the part of the state that it does not use as `idle`, since
    a memory budget counts only a plan's own arguments. The host waits for a GPU only between the
    two, to read the `StepResult`.
    """

    def __init__(
        self,
        model: LanguageModel,
        settings: Settings,
        mesh: Mesh,
        say: Callable[[str], None] = print,
    ) -> None:
        self._settings, self._mesh = settings, mesh
        self._data = models.data_mesh(mesh, settings)
        self._call = JitOrLazy(mesh, say, budget=settings.memory is not None)
        self._scaled = settings.precision == "fp16"
        self._max_norm = settings.clip or math.inf
        self._optimizer = _adamw(settings)
        if self._scaled:
            self._optimizer = optim.loss_scaled(self._optimizer, max_norm=self._max_norm)
        self._model, narrow = model, _NARROW.get(settings.precision)
        self._training = self._transformed(model.training, narrow)
        self._evaluating = self._transformed(model.evaluating, narrow)
        schedule = fshard.Schedule(memory=settings.memory, host_memory=settings.host_memory)
        jit = functools.partial(fshard.jit, schedule=schedule)
        self.gradient = jit(self._gradient, compile=settings.compile)
        self.update = jit(self._update, donate=(0, 1, 2))
        self._summed, self._next = jit(self._summed_loss), fshard.jit(self._next_logits)

    def start(self, params: Tree, frozen: Tree) -> TrainState:
        if self._settings.offload == "host":
            params, frozen = fshard.to_host((params, frozen))
        elif self._settings.offload == "disk":
            assert self._settings.offload_dir is not None
            params, frozen = fshard.to_disk((params, frozen), self._settings.offload_dir)
        return TrainState(params, self._optimizer.init(params), frozen)

    def step(
        self, state: TrainState, batch: Batch, meanwhile: Callable[[], None] = lambda: None
    ) -> tuple[TrainState, StepResult]:
        """Donates `state`. Its parameters stay as they were unless the result is finite.

        `meanwhile` is called between gradient and update, when to wait for the GPU costs nothing.
        """
        params, moments, frozen = state
        scale = moments["scale"] if self._scaled else torch.ones(())
        own, parts = (
            (batch, 1) if self._settings.reproducible else (self._own(batch), self._data.size)
        )
        # A gradient is a mean over ranks, and over microbatches by their rows. It should be a mean
        # over targets, so each microbatch's loss is weighted by its targets a row, times this.
        rows_per_target = len(own.tokens) * parts / batch.target_count().double()
        scalars = map(self._upload, (scale, rows_per_target))
        arguments = params, _each(self._upload, own), frozen, *scalars, self._idle(moments)
        figures, grads = self._call(self.gradient, *arguments)
        figures = figures.cpu()
        result = StepResult(*figures.tolist())
        meanwhile()
        if result.finite or result.overflowed:  # After an overflow, only the loss scale changes.
            arguments = params, grads, moments, figures[1].clone(), self._idle(frozen)
            params, moments = self._call(self.update, *arguments)
        return TrainState(params, moments, frozen), result

    @torch.no_grad()
    def evaluate(self, state: TrainState, rows: TokenRows, numbers: Sequence[int]) -> float:
        """The mean loss of the targets in those rows, a microbatch at a time."""
        s, size = self._settings, self._data.size
        everyones = s.microbatches if s.reproducible else s.microbatches * size
        piece = math.ceil(s.batch / everyones) * size
        total, count = 0.0, 0
        for at in range(0, len(numbers), piece):
            # Every rank must make the same calls, so the last piece is filled with repeats.
            batch = rows.take([numbers[i % len(numbers)] for i in range(at, at + piece)])
            targets = batch.targets.clone()
            targets[len(numbers) - at :] = IGNORED
            batch = batch._replace(targets=targets)
            own = _each(self._upload, self._own(batch))
            idle = self._idle(state.moments)
            total += float(self._call(self._summed, state.params, state.frozen, own, idle))
            count += int(batch.target_count())
        return total / count

    @torch.no_grad()
    def keeps_apart(self, state: TrainState) -> bool:
        """Whether the model can take packed rows. It is tried in float32, whatever --precision."""
        forward = self._transformed(self._model.evaluating, torch.float32)
        leaks = not self._model.takes_positions or batches.leaks(
            lambda tokens, positions: forward(state.params, state.frozen, tokens, positions)[0],
            self._model.vocabulary,
            self._settings.length,
            self._mesh.device,
        )
        return not any(ranks.maximum(self._mesh, leaks))

    @torch.no_grad()
    def sample(self, state: TrainState, prompt: list[int], count: int, seed: int) -> list[int]:
        """`count` tokens to follow `prompt`, each drawn from the 40 likeliest."""
        tokens, length = list(prompt), self._settings.length
        generator = torch.Generator().manual_seed(seed)
        tensor = functools.partial(torch.tensor, device=self._mesh.device)
        for _ in range(count):
            # The model is causal, so padding on the right changes nothing, and one plan serves.
            seen = tokens[-length:]
            window, last = tensor([seen + [0] * (length - len(seen))]), tensor([len(seen) - 1])
            logits = self._call(self._next, state.params, state.frozen, window, last)
            logits = logits.cpu().nan_to_num()
            best, which = logits.topk(min(40, len(logits)))
            drawn = torch.multinomial(((best - best[0]) / 0.7).exp(), 1, generator=generator)
            tokens.append(int(which[drawn]))
        return tokens[len(prompt) :]

    def _transformed(self, forward: Forward, dtype: torch.dtype | None) -> Forward:
        if dtype is not None:
            forward = fshard.cast(forward, dtype, argnums=(0, 1))
        forward = fshard.fsdp(forward, local=self._model.local, lazy=True)
        return forward if self._settings.offload == "none" else fshard.offload(forward)

    def _idle(self, tree: Tree) -> Tree:
        return None if self._settings.memory is None else tree

    def _own(self, batch: Batch) -> Batch:
        return _each(lambda x: x.tensor_split(self._data.size)[self._data.rank], batch)

    def _upload(self, x: Tensor) -> Tensor:
        """A contiguous copy on the device. From pinned memory, the host does not wait for it."""
        device = self._mesh.device
        if x.is_cpu and device.type == "cuda":
            x = torch.empty(x.shape, dtype=x.dtype, pin_memory=True).copy_(x)
        return torch.empty(x.shape, dtype=x.dtype, device=device).copy_(x, non_blocking=True)

    def _gradient(
        self,
        params: Tree,
        batch: Batch,
        frozen: Tree,
        scale: Tensor,
        rows_per_target: Tensor,
        idle: Tree,
    ) -> tuple[Tensor, Tree]:
        """The fields of a `StepResult`, and the gradients. Each target counts alike."""

        def loss(params: Tree, batch: Batch) -> Tensor:
            logits, added = self._training(params, frozen, batch.tokens, batch.positions)
            mean = cross_entropy(logits, batch.targets)
            share = (batch.target_count() * rows_per_target / len(batch.tokens)).float()
            return (mean if added is None else mean + added) * (share * scale)

        count = self._settings.microbatches
        if self._settings.reproducible:
            gradient = fshard.reproducible(loss, count)
        else:
            gradient = fshard.accumulate(loss, count) if count > 1 else fshard.value_and_grad(loss)
        value, grads = gradient(params, batch)
        return torch.stack([value / scale, fshard.tree.norm(grads) / scale, scale]), grads

    def _update(
        self, params: Tree, grads: Tree, moments: Tree, norm: Tensor, idle: Tree
    ) -> tuple[Tree, Tree]:
        """Clips in place. Clipped copies of offloaded gradients would all be held beside them."""
        if self._settings.clip and not self._scaled:  # `loss_scaled` clips for itself.
            factor = (self._max_norm / (norm + 1e-6)).clamp(max=1)
            for grad in sharded_leaves(grads):
                grad.local.mul_(factor)
        return self._optimizer.step(params, grads, moments)

    def _summed_loss(self, params: Tree, frozen: Tree, batch: Batch, idle: Tree) -> Any:
        logits, _ = self._evaluating(params, frozen, batch.tokens, batch.positions)
        flat, targets = logits.float().flatten(0, 1), batch.targets.flatten()
        return fshard.psum(F.cross_entropy(flat, targets, reduction="sum"), self._data)

    def _next_logits(self, params: Tree, frozen: Tree, window: Tensor, last: Tensor) -> Tensor:
        logits, _ = self._evaluating(params, frozen, window, None)
        return logits[0].index_select(0, last)[0].float()


def sharded_leaves(tree: Tree) -> list[Sharded]:
    leaves = optree.tree_leaves(tree, lambda x: isinstance(x, Sharded))
    return [x for x in leaves if isinstance(x, Sharded)]


def _each(fn: Callable[[Tensor], Tensor], batch: Batch) -> Batch:
    tokens, targets, positions = batch
    return Batch(fn(tokens), fn(targets), None if positions is None else fn(positions))


def _adamw(settings: Settings) -> optim.Optimizer:
    # The rate does not depend on --steps, so that a finished run can be made longer.
    final = settings.lr / 10 if settings.decay_steps else settings.lr
    end = settings.decay_steps or settings.warmup
    rate = optim.warmup_cosine(settings.lr, settings.warmup, end, final=final)
    return optim.adamw(rate, betas=(0.9, 0.95), weight_decay=settings.weight_decay)
