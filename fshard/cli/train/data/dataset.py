"""What `--data` names: its files, and the documents or conversations in them."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fshard import FshardError
from fshard.cli.train.data import conversation, formats
from fshard.cli.train.data.conversation import Conversation
from fshard.cli.train.data.formats import FORMATS, Record, unreadable
from fshard.cli.train.messages import first_few

_DATA_SUFFIXES = (".txt", ".md", *formats.JSON, *formats.TABLES, *formats.PARQUET)
_UNREAD_TABLES = (".arrow", ".feather", ".avro", ".orc", ".xlsx", ".xls", ".ods")
_UNREAD_COMPRESSIONS = (".zst", ".zstd", ".bz2", ".xz", ".lz4", ".zip")


class Text(NamedTuple):
    """A document, or if `continued` a piece of one that goes on in the next."""

    text: str
    continued: bool = False


Example = Text | Conversation


@dataclass(frozen=True)
class DataFiles:
    """Files and how to read them. With no files, the documents are Python's own help.

    Unless `strict`, as for a run of version 2, a conversation is trained on even if some of it is
    lost. Its cells and keys are then read as they were when that run began.
    """

    files: tuple[Path, ...]
    field: str = "text"
    encoding: str | None = None
    strict: bool = True

    def __str__(self) -> str:
        return first_few(self.files, 3) or "Python's help"

    @property
    def nbytes(self) -> int:
        return sum(path.stat().st_size for path in self.files)


def find_files(
    paths: Sequence[Path], reserved: Sequence[Path] = ()
) -> tuple[list[Path], list[Path]]:
    """The files at `paths`, and those in their folders that are left out.

    Hidden files, and what is at or under a `reserved` path, are in neither list.
    """
    files, left_out = [], []
    for path in paths:
        try:
            if not path.is_dir():
                files.append(_regular(path))
                continue
            found = list(_walk(path, {x.resolve() for x in reserved}))
            data = [_regular(x) for x in found if _is_data(x)]
        except OSError as error:
            raise unreadable(Path(error.filename or path), error) from error
        if not data:
            raise FshardError(
                f"{path} has no file that ends in {first_few(_DATA_SUFFIXES)}. Name the files "
                f"themselves, or save them as {FORMATS}."
            )
        if unread := [x for x in found if _is_unread_data(x)]:
            raise FshardError(
                f"{path} has data in a form that cannot be read: {first_few(unread, 3)}. Save it "
                f"as {FORMATS}, or name the files to train on."
            )
        files += data
        left_out += [x for x in found if not _is_data(x)]
    return files, left_out


def examples(source: DataFiles) -> Iterator[tuple[Example, float]]:
    """Each example in order, with the share of the data that has been read."""
    if not source.files:
        from pydoc_data.topics import topics

        yield from ((Text(text), n / len(topics)) for n, text in enumerate(topics.values(), 1))
        return
    layouts = conversation.LAYOUTS if source.field == "text" else ()
    keys = (source.field, *layouts, *conversation.SETTINGS)
    first_of_kind: dict[type, str] = {}
    before, total, within = 0, source.nbytes, False
    for path in source.files:
        size = path.stat().st_size
        for record in formats.records(path, source.encoding, keys):
            example = _example(record, source)
            if isinstance(example, Text) and not within and not example.text.strip():
                continue
            first_of_kind.setdefault(type(example), record.where)
            if len(first_of_kind) > 1:
                chat, text = first_of_kind[Conversation], first_of_kind[Text]
                raise FshardError(
                    f"{chat} is a conversation, and {text} is plain text. Pass one kind only."
                )
            within = record.continued
            yield example, (before + size * record.done) / total
        before += size
    if not first_of_kind:
        raise FshardError(f"{source} is empty: it has no text to train on. Pass a file with some.")


def _walk(folder: Path, reserved: set[Path]) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if not path.name.startswith(".") and path.resolve() not in reserved:
            yield from _walk(path, reserved | {folder.resolve()}) if path.is_dir() else [path]


def _is_data(path: Path) -> bool:
    return formats.suffix(path) in _DATA_SUFFIXES and not path.name.lower().startswith("readme.")


def _is_unread_data(path: Path) -> bool:
    """Whether to leave it out would drop data. A copy with another ending may lie beside it."""
    ending, bare = path.suffix.lower(), path.with_suffix("")
    if ending in _UNREAD_COMPRESSIONS:
        return _is_data(bare) and not bare.exists()
    return ending in _UNREAD_TABLES and not any(
        path.with_suffix(other).exists() for other in _DATA_SUFFIXES
    )


def _regular(path: Path) -> Path:
    os.stat(path)
    if not path.is_file():
        raise FshardError(f"{path} is not a regular file. Put the data in one.")
    return path


def _example(record: Record, source: DataFiles) -> Example:
    where, fields, field = record.where, record.fields, source.field
    example: Example
    if chat := conversation.read(record, field, strict=source.strict):
        example = chat
    elif isinstance(fields.get(field), str):
        example = Text(fields[field], record.continued)
    elif field in fields:
        value = conversation.shown(fields[field])
        raise FshardError(f'{where} has {value} for "{field}". Make it a string.')
    else:
        layouts = ', or give it "messages", "conversations", "prompt" or "instruction"'
        raise FshardError(
            f'{where} has no "{field}"; it has {formats.quoted(fields) or "no keys"}. '
            f"Name the key that holds the text with --field{layouts if field == 'text' else ''}."
        )
    try:
        _as_bytes((chat.messages, chat.options, chat.written) if chat else fields[field])
    except UnicodeEncodeError as error:
        raise FshardError(
            f"{where} has {error.object[error.start]!a}, half of a surrogate pair. "
            "Remove or complete it."
        ) from error
    return example


def fingerprint(example: Example) -> bytes:
    """What an example adds to the data's checksum. No UTF-8 text has the byte that ends it."""
    if isinstance(example, Text):
        return _as_bytes(example.text) + (b"" if example.continued else b"\xff")
    return _as_bytes(example.written) + b"\xff"


def _as_bytes(value: object) -> bytes:
    if not isinstance(value, str):
        value = json.dumps(value, ensure_ascii=False, sort_keys=True, default=repr)
    return value.encode()
