"""What `fshard diff` can train: built-in models, Hugging Face models and the user's own."""

import functools
import importlib
import os
import runpy
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fshard.core.mesh import Mesh
from fshard.distributed.agreement.failure import all_or_none
from fshard.testing.models import Loss
from fshard.utils.errors import FshardError, listing

Subject = tuple[Callable[[], nn.Module], Loss, Iterable[Any]]
"""The first three arguments of `compare`."""

KINDS = ("linear", "norm", "attention", "dropout", "frozen", "no_grad", "twice", "unused")
BUILT_IN = {
    "mlp": ("linear", "linear"),
    "transformer": ("attention", "norm", "attention", "norm"),
    "frozen-trunk": ("linear", "no_grad", "frozen", "linear"),
}
_LENGTH, _VOCABULARY = 5, 11


class Layer(nn.Module):
    """One block of a `Stack`, without its residual connection."""

    def __init__(self, kind: str, width: int) -> None:
        super().__init__()
        self.kind = kind
        self.norm = nn.LayerNorm(width) if kind in ("norm", "attention") else nn.Identity()
        self.linear = nn.Linear(width, 3 * width if kind == "attention" else width)
        self.spare = nn.Linear(width, 1) if kind == "unused" else None
        self.requires_grad_(kind not in ("frozen", "no_grad"))

    def forward(self, x: Tensor) -> Tensor:
        x = self.linear(self.norm(x))
        if self.kind == "attention":
            query, key, value = x.chunk(3, -1)
            return F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return F.dropout(x.tanh(), 0.25, self.training) if self.kind == "dropout" else x.tanh()


class Stack(nn.Module):
    """Predicts tokens from tokens and features, through a head tied to its embedding."""

    def __init__(self, kinds: Iterable[str], width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_VOCABULARY, width)
        self.layers = nn.ModuleList(Layer(kind, width) for kind in kinds)
        self.head = nn.Linear(width, _VOCABULARY)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.head.weight, std=width**-0.5)

    def forward(self, tokens: Tensor, features: Tensor) -> Any:
        x = self.embedding(tokens) + features
        for layer in self.layers:
            for _ in range(2 if layer.kind == "twice" else 1):
                with torch.set_grad_enabled(torch.is_grad_enabled() and layer.kind != "no_grad"):
                    change = layer(x)
                x = x + change
        return self.head(x).float().log_softmax(-1)


def stack_loss(model: Any, batch: dict[str, Tensor]) -> Tensor:
    scores = model(batch["tokens"], batch["features"])
    return F.nll_loss(scores.flatten(0, 1), batch["labels"].flatten())


@dataclass(frozen=True)
class Data:
    """How many random batches each rank draws, and their rows."""

    steps: int = 3
    rows: int = 4
    seed: int = 0

    def draw(self, mesh: Mesh, batch: Callable[[torch.Generator], Any]) -> list[Any]:
        generator = torch.Generator().manual_seed(self.seed * mesh.size + mesh.rank)
        return [batch(generator) for _ in range(self.steps)]


def stack(kinds: Iterable[str], width: int, data: Data, mesh: Mesh) -> Subject:
    def batch(generator: torch.Generator) -> dict[str, Tensor]:
        tokens, labels = torch.randint(_VOCABULARY, (2, data.rows, _LENGTH), generator=generator)
        features = torch.randn(data.rows, _LENGTH, width, generator=generator)
        return {"tokens": tokens, "features": features, "labels": labels}

    return functools.partial(Stack, tuple(kinds), width), stack_loss, data.draw(mesh, batch)


def subject(name: str, width: int, data: Data, mesh: Mesh) -> Subject:
    """The model that `--model` names, with its loss and this rank's batches."""
    with all_or_none(mesh, "finding the model"):
        if ":" in name:
            return _from_factory(name, mesh)
        kinds = BUILT_IN.get(name) or name.split(",")
        if all(kind in KINDS for kind in kinds):
            return stack(kinds, width, data, mesh)
        return _pretrained(name, data, mesh)


def imported(name: str) -> Any:
    """What `module:function` or `file.py:function` names."""
    source, _, function = name.rpartition(":")
    try:
        if source.endswith(".py"):
            sys.path.insert(0, os.path.dirname(os.path.abspath(source)))
            return runpy.run_path(source)[function]
        sys.path.insert(0, os.getcwd())
        return getattr(importlib.import_module(source), function)
    except Exception as error:
        raise FshardError(
            f"Cannot import {function} from {source}: {type(error).__name__}: {error}. "
            "Pass module:function or file.py:function."
        ) from error


def _from_factory(name: str, mesh: Mesh) -> Subject:
    factory = imported(name)
    remedy = "Make it a function of the mesh that returns (make_model, loss, batches)."
    try:
        made = factory(mesh)
    except Exception as error:
        raise FshardError(f"{name} raised {type(error).__name__}: {error}. {remedy}") from error
    if not isinstance(made, tuple) or len(made) != 3 or not isinstance(made[2], Iterable):
        raise FshardError(f"{name} returned a {type(made).__name__} of another form. {remedy}")
    return made[0], made[1], list(made[2])


def _pretrained(name: str, data: Data, mesh: Mesh) -> Subject:
    """A causal language model in float32, on random tokens."""
    try:
        import transformers

        transformers.logging.disable_progress_bar()
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except (ImportError, OSError, ValueError) as error:
        raise FshardError(
            f"Cannot load the model {name!r}: {str(error).splitlines()[0].rstrip('.')}. "
            f"Pass one of {listing(BUILT_IN)}; layers joined by commas, from {listing(KINDS)}; "
            "a factory, as module:function or file.py:function; or, with the hf extra installed, "
            "the name or directory of a Hugging Face causal language model."
        ) from error
    shape, vocabulary = (data.rows, 16), model.get_input_embeddings().num_embeddings
    batches = data.draw(mesh, lambda source: torch.randint(vocabulary, shape, generator=source))
    return model.train, _next_token_loss, batches


def _next_token_loss(model: Any, tokens: Tensor) -> Any:
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss
