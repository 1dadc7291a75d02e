"""transformers' causal loss, from each rank's block of the logits.

Backward then sends no logits, and under `jit` they are gathered only if something else uses them.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fshard.core.mesh import Mesh
from fshard.interop.hf.parallel.tensor import own_columns, own_index
from fshard.sharding.collectives import all_gather, psum_scatter


def split_loss(model: Any, mesh: Mesh) -> None:
    """Replaces the model's loss, if it is the usual one."""
    if getattr(model, "loss_type", None) and model.loss_function.__name__ == "ForCausalLMLoss":
        model.loss_function = functools.partial(_loss, mesh, model.loss_function)


def _loss(
    mesh: Mesh,
    usual: Callable[..., Tensor],
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    block = own_columns(logits)
    if block is None or logits.shape[-1] != vocab_size:  # The model has capped or scaled them.
        options = (num_items_in_batch, ignore_index, shift_labels)
        return usual(logits, labels, vocab_size, *options, **kwargs)
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets = shift_labels.flatten().to(block.device)
    counts = targets != ignore_index
    losses = _cross_entropy(block.float().flatten(0, -2), targets * counts, vocab_size, mesh)
    total = losses.masked_fill(~counts, 0).sum()
    return total / (counts.sum() if num_items_in_batch is None else num_items_in_batch)


def _cross_entropy(block: Tensor, targets: Tensor, size: int, mesh: Mesh) -> Tensor:
    """Each rank picks the logits of every rank's targets, so those need not be equal."""
    everyones = all_gather(targets.unsqueeze(-1), mesh, dim=-1)
    columns, elsewhere = own_index(everyones, size, block.shape[-1], mesh)
    picked = psum_scatter(block.gather(-1, columns).masked_fill(elsewhere, 0), mesh, dim=-1)
    normalizers = all_gather(block.logsumexp(-1, keepdim=True), mesh, dim=-1)
    return torch.logsumexp(normalizers, -1) - picked.squeeze(-1)
