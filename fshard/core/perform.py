"""Carries out moves: at once, in buckets and after agreement; or by recording them."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from fshard.core import private, wire
from fshard.core.agree import agree
from fshard.core.move import BUCKET_BYTES, Move
from fshard.core.recording import recorder

REMEDY = "Every rank must run the same collectives, on the same leaves, in the same order."


def perform(moves: Sequence[Move | None], xs: Sequence[Tensor]) -> list[Tensor]:
    """Applies to each tensor its own move, if it has one."""
    results = list(xs)
    todo = [(i, move) for i, move in enumerate(moves) if move is not None]
    active = recorder.get()
    if active is not None:
        for i, move in todo:
            (results[i],) = active.call(move, [xs[i]], move.results([xs[i]]))
        return results

    collectives = [(i, move) for i, move in todo if not move.is_transfer]
    for job in dict.fromkeys(move.mesh.job for _, move in collectives):
        ours = [(i, move) for i, move in collectives if move.mesh.job is job]
        facts = [fact for i, move in ours for fact in move.facts([xs[i]])]
        agree(job.whole, [wire.progress(job), *facts], REMEDY)
    # Results made in inference mode could never be trained on, nor checked for writes.
    with torch.inference_mode(False), torch.no_grad(), private.no_autocast():
        for bucket in _buckets(todo, xs):
            move = merged([move for _, move in bucket])
            done = wire.start(move, [xs[i] for i, _ in bucket]).wait()
            for (i, _), result in zip(bucket, done, strict=True):
                results[i] = result
    return results


def merged(moves: Sequence[Move]) -> Move:
    """One move that does the work of several of one family."""
    return dataclasses.replace(moves[0], layouts=tuple(at for m in moves for at in m.layouts))


def _buckets(todo: list[tuple[int, Move]], xs: Sequence[Tensor]) -> list[list[tuple[int, Move]]]:
    buckets: list[list[tuple[int, Move]]] = []
    filling: dict[object, tuple[list[tuple[int, Move]], int]] = {}
    for i, move in todo:
        (size,) = move.sizes([xs[i]])
        bucket, held = filling.get(move.family, ([], 0))
        if not bucket or held + size > BUCKET_BYTES:
            bucket, held = [], 0
            buckets.append(bucket)
        bucket.append((i, move))
        filling[move.family] = bucket, held + size
    return buckets
