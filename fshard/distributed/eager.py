"""Carries out moves: at once, in buckets and after agreement; or by recording them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fshard.core.comm_op import Move, buckets, default_bucket_bytes, merged
from fshard.core.trace_state import recorder
from fshard.distributed import transfers, transport
from fshard.distributed.consistency import agree
from fshard.utils import torch_compat

REMEDY = "Every rank must run the same collectives, on the same leaves, in the same order."


def perform(moves: Sequence[Move | None], xs: Sequence[Tensor]) -> list[Tensor]:
    """Applies to each tensor its own move, if it has one."""
    results = list(xs)
    todo = {i: move for i, move in enumerate(moves) if move is not None}
    active = recorder.get()
    if active is not None:
        for i, move in todo.items():
            (results[i],) = active.call(move, [xs[i]], move.results([xs[i]]))
        return results

    collectives = [(i, move) for i, move in todo.items() if not move.is_transfer]
    for job in dict.fromkeys(move.mesh.job for _, move in collectives):
        ours = [(i, move) for i, move in collectives if move.mesh.job is job]
        facts = [fact for i, move in ours for fact in move.facts([xs[i]])]
        agree(job.whole, [transport.progress(job), *facts], REMEDY)
    # Results made in inference mode could never be trained on, nor checked for writes.
    with torch.inference_mode(False), torch.no_grad(), torch_compat.no_autocast():
        transport.connect(move.mesh for _, move in collectives)
        sized = [(i, move, sum(move.sizes([xs[i]]))) for i, move in todo.items()]
        for bucket in buckets(sized, default_bucket_bytes(entry[1:] for entry in sized)):
            done = transport.start(
                merged([todo[i] for i in bucket]), [xs[i] for i in bucket]
            ).wait()
            for i, result in zip(bucket, done, strict=True):
                results[i] = result
        if len(collectives) < len(todo):
            transfers.settle()
    return results
