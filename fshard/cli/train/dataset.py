"""Reading training text, as people save it: plain or JSON Lines, in any Unicode encoding."""

import codecs
import json
import re
from pathlib import Path

from fshard.utils import FshardError, listing

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # Before UTF-16's, with which it begins.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


def read_documents(path: Path | None, field: str = "text") -> list[str]:
    """One document for a text file, and one per record for JSON Lines.

    With no path, the documents are the topics of Python's own help.
    """
    if path is None:
        from pydoc_data.topics import topics

        return list(topics.values())
    text = _decode(path, _contents(path))
    if path.suffix.lower() in _JSON_SUFFIXES or _begins_with_record(text):
        # Not splitlines: a JSON string may hold U+2028 and its like.
        lines = enumerate(text.split("\n"), 1)
        found = [_record(f"Line {n} of {path}", line, field) for n, line in lines if line.strip()]
    else:
        found = [re.sub(r"\A\s*\n", "", text).rstrip() + "\n"]
    documents = [document for document in found if document.strip()]
    if not documents:
        raise FshardError(f"{path} is empty: it has no text to train on. Pass a file with some.")
    return documents


def _contents(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise FshardError(
                f"{path} is not a regular file. Every rank reads --data, so put the text in one."
            )
        return path.read_bytes()
    except OSError as error:
        raise FshardError(
            f"Cannot read {path}: {error.strerror}. Pass --data a text or JSON Lines file."
        ) from error


def _decode(path: Path, data: bytes) -> str:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = _unix(data[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise FshardError(
            f"Line {line} of {path} is not {encoding.upper()} text: it has the byte "
            f"{data[error.start]:#04x}. Save the file as UTF-8, uncompressed."
        ) from error
    if "\0" in text:
        raise FshardError(
            f"{path} has NUL bytes: it is binary, or UTF-16 with no byte order mark. "
            "Save it as UTF-8 text."
        )
    # Files that were joined with `cat` have a mark at the start of each.
    return _unix(text).lstrip("\ufeff").replace("\n\ufeff", "\n")


def _unix(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _begins_with_record(text: str) -> bool:
    try:
        return isinstance(json.loads(text.lstrip().partition("\n")[0]), dict)
    except (ValueError, RecursionError):
        return False


def _record(where: str, line: str, field: str) -> str:
    remedy = f'Write one object on each line, such as {{"{field}": "..."}}.'
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise FshardError(
            f"{where} is not JSON ({error.msg}: column {error.colno}). {remedy}"
        ) from error
    except (ValueError, RecursionError) as error:
        raise FshardError(f"{where} cannot be read ({error}). {remedy}") from error
    if not isinstance(record, dict):
        raise FshardError(f"{where} is not a JSON object. {remedy}")
    if field not in record:
        raise FshardError(
            f'{where} has no "{field}"; it has {listing(map(json.dumps, record)) or "no keys"}. '
            "Name the key that holds the text with --field."
        )
    text = record[field]
    if not isinstance(text, str):
        raise FshardError(f'{where} has {json.dumps(text)[:40]} for "{field}". Make it a string.')
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise FshardError(
            f"{where} has {text[error.start]!a}, half of a surrogate pair. Remove or complete it."
        ) from error
    return text
