"""Optimizers as pure functions: `init(params)` and `step(params, grads, moments)`."""

from fshard.optim.adamw import adamw
from fshard.optim.base import Optimizer
from fshard.optim.clip import clip_by_global_norm
from fshard.optim.from_torch import from_torch
from fshard.optim.loss_scaling import loss_scaled
from fshard.optim.muon import muon
from fshard.optim.partition import partition
from fshard.optim.schedules import warmup_cosine
from fshard.optim.sgd import sgd

__all__ = [
    "Optimizer",
    "adamw",
    "clip_by_global_norm",
    "from_torch",
    "loss_scaled",
    "muon",
    "partition",
    "sgd",
    "warmup_cosine",
]
