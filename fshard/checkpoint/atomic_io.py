"""Reading files that may be damaged, writing ones that appear whole or not at all, and locks."""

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

from fshard.distributed.forks import keep_from_children
from fshard.utils.errors import FshardError
from fshard.utils.paths import explaining_os_errors

TEMPORARY = r"\.[0-9a-f]{16}\.partial"
"""How the name of an uncommitted file ends."""

_RESTORE = "Restore it from a copy, or use an earlier one."


def damaged(path: Path, how: str) -> FshardError:
    return FshardError(f"{path} is damaged: {how}. {_RESTORE}")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[FileIO]:
    """An unbuffered regular file. A pipe or a device, which might never end, is refused."""
    with (
        explaining_os_errors(f"Cannot read {path}", _RESTORE),
        open(path, "rb", 0, opener=lambda p, mode: os.open(p, mode | os.O_NONBLOCK)) as file,
    ):
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise damaged(path, "it is not a regular file")
        yield file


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


def writing(path: Path) -> contextlib.AbstractContextManager[None]:
    return explaining_os_errors(f"Cannot write {path}")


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


# Keeps writers out of each other's way, and a reader's files from being removed.
#
# Locks are on files, since one on a directory does not reach other hosts over NFS. A file system
# without locks goes unguarded.


LOCK = "fshard.lock"
"""The file that a folder's writer locks."""


class Busy(Exception):
    """Another process holds the lock."""


@contextlib.contextmanager
def locked(path: Path, flags: int, *, shared: bool = False) -> Iterator[int]:
    """The descriptor of `path`, opened with `flags` and locked."""
    try:
        import fcntl
    except ImportError:
        raise FshardError(
            "save locks and syncs a directory, which takes Linux or macOS. On Windows, use WSL."
        ) from None
    descriptor = os.open(path, flags | os.O_NONBLOCK, 0o666)
    try:
        keep_from_children(descriptor)  # Else a data loader's would hold the lock.
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Busy from None
        except OSError:
            pass
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def sole_writer(file: Path, refusal: str) -> Iterator[None]:
    """Holds a lock on `file`, which exists only meanwhile."""
    with contextlib.ExitStack() as held:
        try:
            with writing(file.parent):
                file.parent.mkdir(parents=True, exist_ok=True)
                descriptor = held.enter_context(locked(file, os.O_RDWR | os.O_CREAT))
                if not file.exists() or not os.path.samestat(os.fstat(descriptor), file.stat()):
                    raise Busy  # Its last holder has just removed it.
        except Busy:
            raise FshardError(refusal) from None
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                os.unlink(file)
