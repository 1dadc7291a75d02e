"""The jitted functions of `fshard train`: the model under the transforms that the flags ask for."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fshard
from fshard import Mesh, optim
from fshard.cli.llama import cross_entropy
from fshard.cli.train.config import Settings
from fshard.cli.train.model import LanguageModel
from fshard.distributed.consistency import on_any_rank
from fshard.optim.base import Optimizer
from fshard.sharding import Tree
from fshard.utils import USE_LAZY

_NARROW = {"bf16": torch.bfloat16, "fp16": torch.float16}


class State(NamedTuple):
    params: Tree
    moments: Tree
    frozen: Tree


class Outcome(NamedTuple):
    """What a step found, which is the same on every rank."""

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
    second copy of the state.
    """

    def __init__(
        self,
        model: LanguageModel,
        settings: Settings,
        mesh: Mesh,
        say: Callable[[str], None] = print,
    ) -> None:
        self._settings, self._mesh, self._say = settings, mesh, say
        self._recordable: dict[object, bool] = {}
        self._scaled = settings.precision == "fp16"
        self._max_norm = settings.clip or math.inf
        self._optimizer = _adamw(settings)
        if self._scaled:
            self._optimizer = optim.loss_scaled(self._optimizer, max_norm=self._max_norm)
        self._training = _transformed(model.training, settings)
        self._evaluating = _transformed(model.evaluating, settings)
        self.gradient = fshard.jit(self._gradient, compile=settings.compile)
        self.update = fshard.jit(self._update, donate=(0, 2))
        self._losses, self._next = fshard.jit(self._row_losses), fshard.jit(self._next_logits)

    def start(self, params: Tree, frozen: Tree) -> State:
        if self._settings.offload == "host":
            params, frozen = fshard.to_host((params, frozen))
        elif self._settings.offload == "disk":
            assert self._settings.offload_dir is not None
            params, frozen = fshard.to_disk((params, frozen), self._settings.offload_dir)
        return State(params, self._optimizer.init(params), frozen)

    def step(self, state: State, rows: Tensor) -> tuple[State, Outcome]:
        """Spends `state`. Its parameters stay as they were unless the outcome is finite."""
        params, moments, frozen = state
        scale = moments["scale"] if self._scaled else torch.ones(())
        loss, grads, norm = self._call(self.gradient, params, self._own(rows), frozen, scale)
        outcome = Outcome(float(loss), float(norm), float(scale))
        if outcome.finite or outcome.overflowed:  # Then loss_scaled only lowers its scale.
            params, moments = self.update(params, grads, moments)
        return State(params, moments, frozen), outcome

    @torch.no_grad()
    def evaluate(self, state: State, rows: Tensor) -> float:
        """The mean loss of `rows`, a microbatch at a time."""
        size = self._mesh.size
        piece = math.ceil(self._settings.batch / size / self._settings.microbatches) * size
        # Every rank must make the same calls, so the last piece is filled with repeats.
        filled = rows[torch.arange(math.ceil(len(rows) / piece) * piece) % len(rows)]
        params, _, frozen = state
        losses = [
            self._call(self._losses, params, frozen, self._own(x)) for x in filled.split(piece)
        ]
        return float(torch.cat(losses)[: len(rows)].mean())

    @torch.no_grad()
    def sample(self, state: State, prompt: list[int], count: int, seed: int) -> list[int]:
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

    def _call(self, jitted: Any, *args: Any) -> Any:
        """Without `jit`, and so with lazy gathering, if any rank cannot record the model."""
        if jitted not in self._recordable:
            cause = ""
            try:
                jitted.plan(*args)
            except Exception as error:  # If the fault is not jit's, it comes up again below.
                cause = f" The cause: {str(error).removesuffix(USE_LAZY).strip()}"
            recordable = not on_any_rank(self._mesh, "whether jit refuses", bool(cause))
            if not recordable and all(self._recordable.values()):
                self._say(f"jit cannot record this model, so it runs with lazy gathering.{cause}")
            self._recordable[jitted] = recordable
        return (jitted if self._recordable[jitted] else jitted.__wrapped__)(*args)

    def _own(self, rows: Tensor) -> Tensor:
        return rows.tensor_split(self._mesh.size)[self._mesh.rank].to(self._mesh.device, copy=True)

    def _gradient(
        self, params: Tree, rows: Tensor, frozen: Tree, scale: Tensor
    ) -> tuple[Tensor, Tree, Tensor]:
        # Where the batch does not split evenly, a rank with more rows counts for more.
        share = len(rows) * self._mesh.size / self._settings.batch
        scale = scale.to(rows.device)

        def loss(params: Tree, rows: Tensor) -> Tensor:
            logits = self._training(params, frozen, rows[:, :-1])
            return cross_entropy(logits, rows[:, 1:]) * (share * scale)

        count = self._settings.microbatches
        gradient = fshard.accumulate(loss, count) if count > 1 else fshard.value_and_grad(loss)
        value, grads = gradient(params, rows)
        if self._scaled:
            return value / scale, grads, fshard.tree.norm(grads) / scale
        return value, *optim.clip_by_global_norm(grads, self._max_norm)

    def _update(self, params: Tree, grads: Tree, moments: Tree) -> tuple[Tree, Tree]:
        return self._optimizer.step(params, grads, moments)

    def _row_losses(self, params: Tree, frozen: Tree, rows: Tensor) -> Tensor:
        logits = self._evaluating(params, frozen, rows[:, :-1])
        losses = torch.stack(list(map(cross_entropy, logits, rows[:, 1:])))
        return fshard.all_gather(losses, self._mesh)

    def _next_logits(self, params: Tree, frozen: Tree, window: Tensor, last: Tensor) -> Tensor:
        return self._evaluating(params, frozen, window)[0].index_select(0, last)[0].float()


def _transformed(logits: Callable[..., Tensor], settings: Settings) -> Callable[..., Tensor]:
    if settings.precision in _NARROW:
        logits = fshard.cast(logits, _NARROW[settings.precision], argnums=(0, 1))
    logits = fshard.fsdp(logits, lazy=True)
    return logits if settings.offload == "none" else fshard.offload(logits)


def _adamw(settings: Settings) -> Optimizer:
    # The rate does not depend on --steps, so that a finished run can be made longer.
    final = settings.lr / 10 if settings.decay_steps else settings.lr
    end = settings.decay_steps or settings.warmup
    rate = optim.warmup_cosine(settings.lr, settings.warmup, end, final=final)
    return optim.adamw(rate, betas=(0.9, 0.95), weight_decay=settings.weight_decay)
