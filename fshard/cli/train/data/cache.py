"""Tokenized data on disk, written once and then mapped into memory.

An entry is a folder. `tokens` has all tokens in a row, and `summary.json` their checksum. For
conversations, `trained` has a flag for each token, and `spans` has a row for each sequence: its
count of tokens, the place of its first trained token, and the number of its conversation. An entry
appears by a rename, so it is whole or absent.

Tokens are a copy of the data. So only their owner may read them, and they go when it does.
"""

import contextlib
import errno
import hashlib
import itertools
import json
import mmap
import os
import re
import shutil
import tempfile
import time
import zlib
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fshard import FshardError
from fshard.cli.train.data.conversation import Conversation
from fshard.cli.train.data.dataset import DataFiles, Text, examples, fingerprint
from fshard.cli.train.data.tokenizer import Tokenizer
from fshard.cli.train.locks import try_lock

_VERSION = 4
"""Raise this when the same files would give other tokens, or an entry's layout changes."""
SMALL = 2**20
"""Less data than this is not worth keeping."""
UNUSED_DAYS = 30
"""How long an entry is kept after its last use."""
_SUMMARY, _ARRAYS = "summary.json", ("tokens", "trained", "spans")
_OURS = re.compile(r"[0-9a-f]{32}(\..*)?")
"""The names of entries, of their locks, and of the folders in which they are written."""


@dataclass(frozen=True)
class Tokens:
    """An entry. `spans` has no rows for plain text, and `cache` is `None` if it is not kept.

    `checksum` is that of the data, and `digest` that of what became of it. `stops` are the tokens
    with which trained turns end. If `revised`, a run of version 2 may have had other tokens.
    """

    tokens: NDArray[Any]
    trained: NDArray[np.bool_]
    spans: NDArray[np.int64]
    checksum: str
    largest: int
    revised: bool
    digest: str
    stops: tuple[int, ...]
    cache: Path | None
    reused: bool

    @property
    def is_chat(self) -> bool:
        return len(self.spans) > 0


def cache_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fshard")


def tokenize(source: DataFiles, tokenizer: Tokenizer) -> Generator[float | None, None, Tokens]:
    """Often yields the share that is done, or `None` while another process does the work."""
    root = cache_root()
    try:
        _evict(root)
        if source.nbytes >= SMALL:
            entry = root / _name(source, tokenizer)
            if _is_writable(root):
                return (yield from _fill(entry, source, tokenizer))
            if found := (yield from _read(entry, tokenizer.dtype)):
                return found
        root = Path(tempfile.gettempdir())
        with tempfile.TemporaryDirectory(prefix="fshard-", ignore_cleanup_errors=True) as scratch:
            yield from _write(Path(scratch), source, tokenizer)
            return replace((yield from _read_back(Path(scratch), tokenizer.dtype)), cache=None)
    except OSError as error:
        raise FshardError(
            f"Cannot keep the tokens of {source} in {root}: {error.strerror}. Make room there, or "
            "set XDG_CACHE_HOME to another folder."
        ) from error


def _stamps(files: Iterable[Path]) -> list[list[Any]]:
    found = [(path.resolve(), path.stat()) for path in files]
    return [[str(at), x.st_size, x.st_mtime_ns, x.st_ctime_ns] for at, x in found]


def _name(source: DataFiles, tokenizer: Tokenizer) -> str:
    files = [path.name for path in source.files], _stamps(source.files)
    parts = _VERSION, files, source.field, source.encoding, source.strict, tokenizer.identity()
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def _is_writable(root: Path) -> bool:
    with contextlib.suppress(OSError):
        root.mkdir(0o700, parents=True, exist_ok=True)
    return root.is_dir() and os.access(root, os.W_OK)


def _evict(root: Path) -> None:
    """Removes each entry that no run has mapped, if its data has changed or it is long unused."""
    if not (root.is_dir() and os.access(root, os.R_OK | os.W_OK)):
        return
    for path in [path for path in root.iterdir() if _OURS.fullmatch(path.name)]:
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            if time.time() - path.stat().st_mtime > UNUSED_DAYS * 86400 or _is_stale(path):
                tokens = path / "tokens"
                if tokens.exists() and not try_lock(held.enter_context(tokens.open("r+b"))):
                    continue
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def _is_stale(entry: Path) -> bool:
    try:
        stamps = json.loads((entry / _SUMMARY).read_bytes())["stamps"]
        files = [Path(at) for at, *_ in stamps]
    except (OSError, ValueError, KeyError, TypeError):
        return False
    return not all(path.exists() for path in files) or _stamps(files) != stamps


def _fill(
    entry: Path, source: DataFiles, tokenizer: Tokenizer
) -> Generator[float | None, None, Tokens]:
    """The entry, which is made first if it is missing or damaged."""
    while not (found := (yield from _read(entry, tokenizer.dtype))):
        with entry.with_suffix(".lock").open("a") as lock:
            if not try_lock(lock):
                time.sleep(0.05)
                yield None
            elif not (yield from _read(entry, tokenizer.dtype)):
                shutil.rmtree(entry, ignore_errors=True)
                yield from _publish(entry, source, tokenizer)
                return (yield from _read_back(entry, tokenizer.dtype))
    with contextlib.suppress(OSError):
        os.utime(entry)
    return found


def _publish(entry: Path, source: DataFiles, tokenizer: Tokenizer) -> Iterator[float]:
    # Hosts may share the cache without sharing locks, so each writer has a folder of its own.
    prefix = f"{entry.name}.{os.uname().nodename}."
    for abandoned in entry.parent.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=entry.parent) as scratch:
        (partial := Path(scratch, "entry")).mkdir(0o700)
        yield from _write(partial, source, tokenizer, durable=True)
        try:
            partial.rename(entry)
        except OSError:
            if not entry.exists():
                raise


def _write(
    folder: Path, source: DataFiles, tokenizer: Tokenizer, *, durable: bool = False
) -> Iterator[float]:
    checksum, done, largest = hashlib.blake2b(digest_size=8), 0.0, 0
    stamps, stops, revised = _stamps(source.files), set[int](), False

    def private(path: str, flags: int) -> int:
        return os.open(path, flags, 0o600)

    def read() -> Iterator[Any]:
        nonlocal done, revised
        for example, share in examples(source):
            checksum.update(fingerprint(example))
            done = share
            if isinstance(example, Text) and tokenizer.opening:
                revised = revised or example.text.startswith(tokenizer.opening)
            yield example

    with contextlib.ExitStack() as stack:
        names, sums = (*_ARRAYS, _SUMMARY), dict.fromkeys(_ARRAYS, 0)
        files = {x: stack.enter_context(open(folder / x, "wb", opener=private)) for x in names}

        def append(name: str, array: NDArray[Any]) -> None:
            files[name].write(data := array.tobytes())
            sums[name] = zlib.crc32(data, sums[name])

        def conversations(chats: Iterator[Conversation]) -> Iterator[NDArray[Any]]:
            nonlocal revised
            for number, chat in enumerate(chats):
                for sequence in tokenizer.conversation(chat):
                    trained, revised = sequence.trained, revised or sequence.revised
                    trained[:1] = False  # Nothing predicts the first token.
                    first = trained.argmax() if trained.any() else 0
                    stops.update(sequence.stops)
                    append("trained", trained)
                    append("spans", np.array([len(trained), first, number], np.int64))
                    yield sequence.tokens

        first = next(rest := read())
        encode = conversations if isinstance(first, Conversation) else tokenizer.documents
        for ids in encode(itertools.chain([first], rest)):
            tokens = np.asarray(ids, tokenizer.dtype)
            append("tokens", tokens)
            largest = int(tokens.max(initial=largest))
            yield done
        summary = {"checksum": checksum.hexdigest(), "largest": largest, "stamps": stamps}
        summary |= {"revised": revised, "stops": sorted(stops)}
        files[_SUMMARY].write(json.dumps(summary | {"seal": _seal(summary, sums)}).encode())
        for file in files.values() if durable else ():
            file.flush()
            os.fsync(file.fileno())


def _seal(summary: dict[str, Any], sums: dict[str, int]) -> int:
    """Changes with any byte of an entry."""
    return zlib.crc32(json.dumps([summary, sums]).encode())


def _read(folder: Path, dtype: str) -> Generator[None, None, Tokens | None]:
    """The entry in `folder`, unless it is missing or damaged. That takes reading all of it."""
    arrays, sums = [], dict.fromkeys(_ARRAYS, 0)
    try:
        summary = dict(json.loads((folder / _SUMMARY).read_bytes()))
        for name, kind in zip(_ARRAYS, (dtype, "bool", "int64"), strict=True):
            # A map holds the lock for as long as it lasts, which keeps `_evict` away.
            with (folder / name).open("rb") as file:
                if not try_lock(file, shared=True):
                    return None
                while data := file.read(2**22):
                    sums[name] = zlib.crc32(data, sums[name])
                    yield None
                mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) if file.tell() else b""
            arrays.append(np.frombuffer(mapped, kind))
        if summary.pop("seal") != _seal(summary, sums):
            return None
    except (OSError, ValueError, KeyError, TypeError):
        return None
    tokens, trained, spans = arrays
    digest = "".join(f"{value:08x}" for value in sums.values())
    figures = summary["checksum"], summary["largest"], summary["revised"], digest
    stops = tuple(summary["stops"])
    return Tokens(tokens, trained, spans.reshape(-1, 3), *figures, stops, folder, reused=True)


def _read_back(folder: Path, dtype: str) -> Generator[None, None, Tokens]:
    if not (found := (yield from _read(folder, dtype))):
        raise OSError(errno.EIO, "what was written there does not read back")
    return replace(found, reused=False)
