"""Getting the data tokenized, on all ranks together."""

import contextlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from fshard import Mesh
from fshard.cli.train import run_dir
from fshard.cli.train.config import Settings
from fshard.cli.train.data import cache
from fshard.cli.train.data.cache import Tokens
from fshard.cli.train.data.dataset import Source, find_files
from fshard.cli.train.data.tokenizer import Tokenizer
from fshard.cli.train.logs import Display
from fshard.distributed.agreement.consistency import all_gather_json
from fshard.distributed.agreement.failure import all_or_none
from fshard.utils.errors import listing

_TURN = 0.25
"""Seconds of work between two meetings of the ranks, so that none waits as long as --timeout."""


class Stopped(Exception):
    """Some rank was asked to stop. Every rank raises this."""


def sources(settings: Settings, display: Display) -> tuple[Source, Source | None]:
    """Those of --data and --eval-data. A folder gives nothing that another flag names."""

    def source(paths: Sequence[Path], others: Sequence[Path]) -> Source:
        results = filter(None, (settings.out, settings.metrics, settings.tensorboard, run_dir.RUNS))
        files, left_out = find_files(paths, [*others, *results])
        if left_out:
            display.say("not data", f"{listing(left_out, 3)}. To read such a file, name it.")
        return Source(tuple(files), settings.field, settings.encoding, settings.version > 1)

    data, held_out = settings.data or (), settings.eval_data or ()
    return source(data, held_out), source(held_out, data) if held_out else None


def tokenized(
    source: Source, tokenizer: Tokenizer, mesh: Mesh, display: Display, stopping: Callable[[], bool]
) -> Tokens:
    """One of the ranks that share a cache does the work, and all map the result."""
    found: Tokens | None = None
    share: float | None = None
    work = cache.tokenize(source, tokenizer)
    with contextlib.closing(work), display.tokenizing() as show:
        while True:
            with all_or_none(mesh, "tokenizing"):
                until = time.monotonic() + _TURN
                try:
                    while found is None:
                        share = next(work)
                        if time.monotonic() >= until:
                            break
                except StopIteration as finished:
                    found, share = finished.value, None
            reports = all_gather_json(mesh, [found is not None, share, stopping()])
            done, shares, stops = zip(*reports, strict=True)
            if all(done):
                break
            if any(stops):
                raise Stopped
            if working := [x for x in shares if x is not None]:
                show(min(working))
    assert found is not None
    reused = all(all_gather_json(mesh, found.reused))  # Any rank may have done the work.
    if found.cache:
        display.say("tokens", f"{'read from' if reused else 'cached in'} {found.cache}")
    elif source.nbytes >= cache.SMALL:
        root = cache.cache_root()
        display.warn("tokens", f"not cached: {root} is not writable. Set XDG_CACHE_HOME.")
    return found
