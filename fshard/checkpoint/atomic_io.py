"""Files that are read with care, and appear whole or not at all."""

import contextlib
import errno
import functools
import json
import operator
import os
import re
import secrets
import stat
from collections.abc import Iterable, Iterator
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

from fshard.utils import FshardError

TEMPORARY = r"\.[0-9a-f]{16}\.partial"
"""How the name of an uncommitted file ends."""

_RESTORE = "Restore it from a copy, or use an earlier one."


def damaged(path: Path, how: str) -> FshardError:
    return FshardError(f"{path} is damaged: {how}. {_RESTORE}")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[FileIO]:
    """An unbuffered regular file. A pipe or a device, which might never end, is refused."""
    try:
        with open(path, "rb", 0, opener=lambda p, mode: os.open(p, mode | os.O_NONBLOCK)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise damaged(path, "it is not a regular file")
            yield file
    except OSError as error:
        raise FshardError(f"Cannot read {path}: {error.strerror}. {_RESTORE}") from error


def parse_json(path: Path, text: bytes) -> dict[str, Any]:
    try:
        found = json.loads(text)
    except RecursionError:
        raise damaged(path, "its JSON is nested too deeply") from None
    except ValueError as error:
        raise damaged(path, f"it is not valid JSON ({error})") from None
    if not isinstance(found, dict):
        raise damaged(path, "it holds no JSON object")
    return found


def read_json(path: Path, most: int) -> dict[str, Any]:
    with reading(path) as file:
        size = os.fstat(file.fileno()).st_size
        if size > most:
            raise damaged(path, f"it has {size} bytes, and the limit is {most}")
        return parse_json(path, file.read(size))


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns the system's refusal to write `path` into an error of ours."""
    try:
        yield
    except OSError as error:
        raise FshardError(
            f"Cannot write {path}: {error.strerror}. "
            "Use a writable directory with enough free space."
        ) from error


class Access(NamedTuple):
    """Who may use a file. What a new one replaces may have been made private, or shared."""

    mode: int
    group: int

    def grant(self, file: Path | int) -> None:
        mode = self.mode
        try:
            if os.stat(file).st_gid != self.group:
                os.chown(file, -1, self.group)
        except OSError:  # Then our own group gets what everyone had.
            mode = mode & ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
        with contextlib.suppress(OSError):  # Some file systems have no modes.
            os.chmod(file, mode)


def access_to(paths: Iterable[Path]) -> Access | None:
    """What all of `paths` allow, of those that exist."""
    found = []
    for path in paths:
        with contextlib.suppress(OSError):
            found.append(path.stat())
    if not found:
        return None
    mode = functools.reduce(operator.and_, (stat.S_IMODE(x.st_mode) for x in found))
    return Access(mode, found[0].st_gid)


class AtomicFile:
    """A file that takes the place of `path` when it is committed, and is otherwise removed.

    It gets `access`, or else that of the file which it replaces, and is private until then.
    """

    def __init__(self, path: Path, access: Access | None = None) -> None:
        if os.path.isdir(path):
            raise FshardError(f"Cannot write {path}, which is a folder. Name a file in it.")
        self.path, self._access = path, access or access_to([path])
        self._temporary = path.with_name(f"{path.name}.{secrets.token_hex(8)}.partial")
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            for name in os.listdir(path.parent):  # What killed writers of this path have left.
                if re.fullmatch(re.escape(path.name) + TEMPORARY, name):
                    path.with_name(name).unlink(missing_ok=True)
            flags, mode = os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if self._access else 0o666
            self._descriptor = os.open(self._temporary, flags, mode)

    def write(self, data: bytes | memoryview) -> None:
        left = memoryview(data)
        with writing(self.path):
            while left:
                left = left[os.write(self._descriptor, left) :]

    def commit(self) -> None:
        with writing(self.path):
            if self._access:
                self._access.grant(self._descriptor)
            os.fsync(self._descriptor)
            os.replace(self._temporary, self.path)
            sync_directory(self.path.parent)

    def __enter__(self) -> "AtomicFile":
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            os.close(self._descriptor)
        with contextlib.suppress(OSError):
            os.unlink(self._temporary)


def write_atomically(path: Path, data: bytes) -> None:
    with AtomicFile(path) as temporary:
        temporary.write(data)
        temporary.commit()


def sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems have no such act.
            raise
    finally:
        os.close(descriptor)
