"""Getting the data tokenized, on all ranks together."""

import contextlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from fshard import Mesh
from fshard.cli.train import ranks, run_dir
from fshard.cli.train.config import Settings
from fshard.cli.train.data import cache
from fshard.cli.train.data.cache import Tokens
from fshard.cli.train.data.dataset import DataFiles, find_files
from fshard.cli.train.data.tokenizer import Tokenizer
from fshard.cli.train.logs import Display
from fshard.cli.train.messages import first_few

_TURN = 0.25
"""Seconds of work between two meetings of the ranks, so that none waits as long as --timeout."""


class Stopped(Exception):
    """Some rank was asked to stop. Every rank raises this."""


def sources(
    settings: Settings, display: Display, past: run_dir.EarlierStart
) -> tuple[DataFiles, DataFiles | None]:
    """Those of --data and --eval-data. A folder gives nothing that another flag names."""

    def source(paths: Sequence[Path], others: Sequence[Path]) -> DataFiles:
        results = filter(None, (settings.out, settings.metrics, settings.tensorboard, run_dir.RUNS))
        files, left_out = find_files(paths, [*others, *results])
        if left_out:
            display.say("not data", f"{first_few(left_out, 3)}. To read such a file, name it.")
        return DataFiles(
            tuple(files), settings.field, settings.encoding, strict=not past.is_lenient
        )

    data, held_out = settings.data or (), settings.eval_data or ()
    return source(data, held_out), source(held_out, data) if held_out else None


def tokenized(
    source: DataFiles,
    tokenizer: Tokenizer,
    mesh: Mesh,
    display: Display,
    stopping: Callable[[], bool],
) -> Tokens:
    """One of the ranks that share a cache does the work, and all map the result."""
    found: Tokens | None = None
    share: float | None = None  # How much is done, if this rank does the work.
    work = cache.tokenize(source, tokenizer)
    with contextlib.closing(work), display.tokenizing() as show:
        while True:
            with ranks.all_or_none(mesh):
                until = time.monotonic() + _TURN
                try:
                    while found is None:
                        share = next(work)
                        if time.monotonic() >= until:
                            break
                except StopIteration as finished:
                    found, share = finished.value, None
            left = 0 if share is None else 1 - share
            busy, stop, left = ranks.maximum(mesh, found is None, stopping(), left)
            if not busy:
                break
            if stop:
                raise Stopped
            if left:
                show(1 - left)
    assert found is not None
    reused = all(ranks.gather(mesh, found.reused))  # Any rank may have done the work.
    if found.cache:
        display.say("tokens", f"{'read from' if reused else 'cached in'} {found.cache}")
    elif source.nbytes >= cache.SMALL:
        root = cache.cache_root()
        display.warn("tokens", f"not cached: {root} is not writable. Set XDG_CACHE_HOME.")
    return found
