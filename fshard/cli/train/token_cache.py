"""Tokenized data on disk, written once and then mapped into memory.

An entry is a folder. `tokens` has all tokens in a row, and `summary.json` their checksum. For
conversations, `trained` has a flag for each token, and `spans` each one's count of tokens and the
place of its first trained token. An entry appears by a rename, so it is whole or absent.
"""

import contextlib
import hashlib
import itertools
import json
import os
import shutil
import tempfile
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fshard.checkpoint import locks
from fshard.cli.train.conversation import Conversation
from fshard.cli.train.dataset import Source, examples, fingerprint
from fshard.cli.train.tokenizer import Tokenizer
from fshard.utils import FshardError

_VERSION = 1
"""Raise this when the same files would give other tokens, or an entry's layout changes."""
SMALL = 2**20
"""Less data than this is not worth keeping."""
_SUMMARY = "summary.json"


@dataclass(frozen=True)
class Tokens:
    """An entry. `spans` has no rows for plain text, and `cache` is `None` if it is not kept."""

    tokens: NDArray[Any]
    trained: NDArray[np.bool_]
    spans: NDArray[np.int64]
    checksum: str
    largest: int
    cache: Path | None
    reused: bool

    @property
    def is_chat(self) -> bool:
        return len(self.spans) > 0


def cache_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fshard")


def tokenize(source: Source, tokenizer: Tokenizer) -> Generator[float | None, None, Tokens]:
    """Often yields the share that is done, or `None` while another process does the work."""
    root = cache_root()
    try:
        if source.nbytes >= SMALL:
            entry = root / _name(source, tokenizer)
            if entry.exists() or _is_writable(root):
                reused = entry.exists()
                yield from _fill(entry, source, tokenizer)
                return _read(entry, tokenizer.dtype, entry, reused)
        root = Path(tempfile.gettempdir())
        with tempfile.TemporaryDirectory(prefix="fshard-", ignore_cleanup_errors=True) as scratch:
            yield from _write(Path(scratch), source, tokenizer)
            return _read(Path(scratch), tokenizer.dtype, None, False)
    except OSError as error:
        raise FshardError(
            f"Cannot keep the tokens of {source} in {root}: {error.strerror}. Make room there, or "
            "set XDG_CACHE_HOME to another folder."
        ) from error


def _name(source: Source, tokenizer: Tokenizer) -> str:
    files = [(path.name, path.resolve(), path.stat()) for path in source.files]
    stamps = [(name, str(at), x.st_size, x.st_mtime_ns, x.st_ctime_ns) for name, at, x in files]
    parts = _VERSION, stamps, source.field, source.encoding, source.tables, tokenizer.identity()
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def _is_writable(root: Path) -> bool:
    with contextlib.suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
    return root.is_dir() and os.access(root, os.W_OK)


def _fill(entry: Path, source: Source, tokenizer: Tokenizer) -> Iterator[float | None]:
    while not entry.exists():
        try:
            with locks.locked(entry.with_suffix(".lock"), os.O_RDWR | os.O_CREAT):
                if not entry.exists():
                    yield from _publish(entry, source, tokenizer)
        except locks.Busy:
            time.sleep(0.05)
            yield None


def _publish(entry: Path, source: Source, tokenizer: Tokenizer) -> Iterator[float]:
    # Hosts may share the cache without sharing locks, so each writer has a folder of its own.
    prefix = f"{entry.name}.{os.uname().nodename}."
    for abandoned in entry.parent.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=entry.parent) as scratch:
        (partial := Path(scratch, "entry")).mkdir()
        yield from _write(partial, source, tokenizer, durable=True)
        try:
            partial.rename(entry)
        except OSError:
            if not entry.exists():
                raise


def _write(
    folder: Path, source: Source, tokenizer: Tokenizer, *, durable: bool = False
) -> Iterator[float]:
    checksum, done, largest = hashlib.blake2b(digest_size=8), 0.0, 0

    def read() -> Iterator[Any]:
        nonlocal done
        for example, share in examples(source):
            checksum.update(fingerprint(example))
            done = share
            yield example

    with contextlib.ExitStack() as stack:
        names = ("tokens", "trained", "spans", _SUMMARY)
        files = {name: stack.enter_context((folder / name).open("wb")) for name in names}

        def conversations(chats: Iterator[Conversation]) -> Iterator[list[int]]:
            for ids, trained in map(tokenizer.conversation, chats):
                trained[:1] = False  # Nothing predicts the first token.
                first = trained.argmax() if trained.any() else 0
                files["trained"].write(trained.tobytes())
                files["spans"].write(np.array([len(ids), first], np.int64).tobytes())
                yield ids

        first = next(rest := read())
        encode = conversations if isinstance(first, Conversation) else tokenizer.documents
        for ids in encode(itertools.chain([first], rest)):
            tokens = np.asarray(ids, tokenizer.dtype)
            files["tokens"].write(tokens.tobytes())
            largest = int(tokens.max(initial=largest))
            yield done
        sizes = {name: files[name].tell() for name in names[:-1]}
        summary = {"checksum": checksum.hexdigest(), "largest": largest, "bytes": sizes}
        files[_SUMMARY].write(json.dumps(summary | {"of": str(source)}).encode())
        for file in files.values() if durable else ():
            file.flush()
            os.fsync(file.fileno())


def _read(folder: Path, dtype: str, cache: Path | None, reused: bool) -> Tokens:
    def mapped(name: str, dtype: str) -> NDArray[Any]:
        size = (folder / name).stat().st_size
        if size != summary["bytes"][name]:
            raise ValueError(f"{name} has {size} bytes of {summary['bytes'][name]}")
        return np.asarray(np.memmap(folder / name, dtype, "r")) if size else np.zeros(0, dtype)

    try:
        summary = json.loads((folder / _SUMMARY).read_bytes())
        tokens, trained = mapped("tokens", dtype), mapped("trained", "bool")
        spans = mapped("spans", "int64").reshape(-1, 2)
        return Tokens(
            tokens, trained, spans, summary["checksum"], summary["largest"], cache, reused
        )
    except (OSError, ValueError, KeyError) as error:
        raise FshardError(
            f"The cached tokens in {folder} are damaged ({error}). Remove that folder."
        ) from error
