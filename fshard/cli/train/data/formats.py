"""The records of a data file in each format, one at a time, each with its place for messages."""

import contextlib
import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fshard import FshardError
from fshard.cli.train.messages import first_few, require

FORMATS = "text, JSON Lines, a JSON array, CSV or Parquet"
JSON, TABLES, PARQUET = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".parquet",)
_GZIP = b"\x1f\x8b"
_BLOCK = 2**14
"""A text file is read about this many characters at a time."""
_DELIMITERS = ",;\t|"
_TITLE_ROWS = 20
MOST_CHARACTERS, MOST_VALUES, MOST_DEPTH = 2**26, 2**21, 100
"""The limits of one record."""
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_FILLED = re.compile(r"\S")


@dataclass
class TextFile:
    """`done` is the share of the file that `lines` has read."""

    path: Path
    encoding: str | None
    done: float = 0.0

    def lines(self) -> Iterator[str]:
        """Each line with its newline."""
        for number, line in enumerate(self.pieces(MOST_CHARACTERS + 1), 1):
            if len(line) > MOST_CHARACTERS and not line.endswith("\n"):
                raise _too_large(f"Line {number} of {self.path}", MOST_CHARACTERS, "characters")
            yield line

    def pieces(self, limit: int) -> Iterator[str]:
        """The lines, of which one with more than `limit` characters comes in several pieces."""
        try:
            with self.path.open("rb") as raw:
                data = gzip.GzipFile(fileobj=raw) if raw.peek().startswith(_GZIP) else raw
                size = self.path.stat().st_size
                encoding = self.encoding or json.detect_encoding(data.peek(4))
                with io.TextIOWrapper(data, encoding) as text:
                    while line := text.readline(limit):
                        self.done = raw.tell() / size
                        yield line.removeprefix("\ufeff")  # Joined files have a BOM each.
        except UnicodeError as error:
            raise FshardError(
                f"Cannot decode {self.path}: {error}. Save it in UTF-8, as {FORMATS}, or name its "
                "encoding, as in --encoding cp1252."
            ) from error
        except (OSError, EOFError, zlib.error) as error:
            raise unreadable(self.path, error) from error


def unreadable(path: Path, error: Exception) -> FshardError:
    cause = getattr(error, "strerror", None) or str(error).rstrip(".")
    return FshardError(f"Cannot read {path}: {cause}. Pass a whole, readable file of {FORMATS}.")


def _too_large(where: str, limit: int, unit: str) -> FshardError:
    return FshardError(
        f"{where} has more than {limit:,} {unit}, the limit for one record. Split or simplify it. "
        "A document of any length can be a .txt file of its own."
    )


class Record(NamedTuple):
    """`done` is the share of its file read so far. A `continued` text goes on in the next one.

    A `tabular` record is a row of CSV or Parquet.
    """

    where: str
    fields: dict[str, Any]
    done: float
    continued: bool = False
    tabular: bool = False


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def records(path: Path, encoding: str | None, keys: Sequence[str]) -> Iterator[Record]:
    """`keys` are the fields that matter, the text's first."""
    if suffix(path) in PARQUET:
        return _parquet(path, keys)
    file = TextFile(path, encoding)
    start = _first(file.pieces(_BLOCK)).lstrip()
    if suffix(path) in JSON:
        return (_json_array if start.startswith("[") else _json_lines)(file, keys[0])
    if start.startswith("{") and isinstance(decoded(str(path), _first(file.lines())), dict):
        return _json_lines(file, keys[0])
    return _table(file, keys) if suffix(path) in TABLES else _prose(file, keys[0])


def _first(lines: Iterator[str]) -> str:
    return next(filter(str.strip, lines), "")


def decoded(where: str, value: Any) -> Any:
    """What a string of JSON holds, since a cell can hold a list in no other way. Else `value`."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return _loads(where, value)
    return value


def _loads(where: str, text: str) -> Any:
    _check_values(where, text)
    try:
        return _checked(where, json.loads(text))
    except RecursionError as error:
        raise _too_large(where, MOST_DEPTH, "levels of nesting") from error


def _check_values(where: str, text: str) -> None:
    """Once parsed, a small value takes some thirty times its size. So they are counted first."""
    if len(text) > MOST_VALUES and sum(map(_STRING.sub("", text).count, ",[{")) > MOST_VALUES:
        raise _too_large(where, MOST_VALUES, "values")


def _checked(where: str, value: Any) -> Any:
    if characters(where, value) > MOST_CHARACTERS:
        raise _too_large(where, MOST_CHARACTERS, "characters")
    return value


def characters(where: str, value: Any) -> int:
    """The length of all strings within `value`, unless it is too deeply nested."""
    level, size = [value], 0
    for _ in range(MOST_DEPTH + 1):
        size += sum(len(x) for x in level if isinstance(x, str))
        if not (nested := [x for x in level if isinstance(x, dict | list)]):
            return size
        level = [y for x in nested for y in (x.values() if isinstance(x, dict) else x)]
    raise _too_large(where, MOST_DEPTH, "levels of nesting")


def _prose(file: TextFile, field: str) -> Iterator[Record]:
    """One document, with no blank lines around it and one newline at its end."""
    pieces, space, begun = file.pieces(_BLOCK), io.StringIO(), False
    while block := "".join(itertools.islice(pieces, 16)):
        if body := block.rstrip():
            text = space.getvalue() + body
            text = text if begun else re.sub(r"\A\s*\n", "", text)
            yield Record(str(file.path), {field: text}, file.done, continued=True)
            space, begun = io.StringIO(), True
        space.write(block[len(body) :])
        if space.tell() > MOST_CHARACTERS:
            raise FshardError(
                f"{file.path} has more than {MOST_CHARACTERS:,} blanks in a row. Remove them."
            )
    if begun:
        yield Record(str(file.path), {field: "\n"}, 1.0)


def _json_lines(file: TextFile, field: str) -> Iterator[Record]:
    for number, line in enumerate(file.lines(), 1):
        if not line.isspace():
            where = f"Line {number} of {file.path}"
            try:
                value = _loads(where, line.rstrip("\n"))
            except ValueError as error:
                cause = re.sub(r"line 1 | \(char \d+\)", "", str(error))
                raise FshardError(
                    f"{where} is not JSON ({cause}). {_write_objects(field)}"
                ) from error
            yield _object(where, value, file.done, field)


def _json_array(file: TextFile, field: str) -> Iterator[Record]:
    """Parses an element at a time. One that is not all in `text` is tried again with more."""
    pieces, parse = file.pieces(_BLOCK), json.JSONDecoder().raw_decode
    text, at, line = "", 0, 1

    def read_more() -> bool:
        nonlocal text, at, line
        more, held = io.StringIO(), len(text) - at
        wanted = max(_BLOCK, min(held, MOST_CHARACTERS - held))
        while more.tell() < wanted and (piece := next(pieces, "")):
            more.write(piece)
        if more.tell():
            text, at, line = text[at:] + more.getvalue(), 0, line + text.count("\n", 0, at)
        return more.tell() > 0

    def peek() -> str:
        nonlocal at
        while not (found := _FILLED.search(text, at)):
            at = len(text)
            if not read_more():
                return ""
        at = found.start()
        return found[0]

    def element(where: str) -> tuple[Any, int]:
        while True:
            try:
                return parse(text, at)
            except RecursionError as error:
                raise _too_large(where, MOST_DEPTH, "levels of nesting") from error
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(text) - 16 or error.msg.startswith("Unterminated")
                if is_cut and len(text) - at > MOST_CHARACTERS:
                    raise _too_large(where, MOST_CHARACTERS, "characters") from None
                if not (is_cut and read_more()):
                    raise
            _check_values(where, text)

    number = 0
    try:
        while peek() == ("," if number else "["):
            at += 1
            if peek() != "]" or number:
                number += 1
                value, at = element(where := f"Record {number} of {file.path}")
                yield _object(where, _checked(where, value), file.done, field)
        if peek() != "]":
            raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
        at += 1
        if peek():
            raise json.JSONDecodeError("Extra data", text, at)
    except ValueError as error:
        line += getattr(error, "lineno", 1) - 1
        raise FshardError(
            f"Line {line} of {file.path} is not JSON ({getattr(error, 'msg', error)}: near record "
            f"{number}). {_write_objects(field)}"
        ) from error


def _object(where: str, value: Any, done: float, field: str) -> Record:
    if not isinstance(value, dict):
        raise FshardError(f"{where} is not a JSON object. {_write_objects(field)}")
    return Record(where, value, done)


def _write_objects(field: str) -> str:
    return f'Write objects such as {{"{field}": "..."}}, one on each line or all in one array.'


def _table(file: TextFile, keys: Sequence[str]) -> Iterator[Record]:
    if not _first(file.pieces(_BLOCK)):
        return
    csv.field_size_limit(MOST_CHARACTERS)
    name = _namer(keys)
    above, dialect = _find_header(file, keys, name)
    line, size = above + 1, 0

    def counted(text: str) -> str:
        nonlocal size
        if (size := size + len(text)) > MOST_CHARACTERS:
            raise _too_large(f"Line {line} of {file.path}", MOST_CHARACTERS, "characters")
        return text

    lines = map(counted, itertools.islice(file.lines(), above, None))
    rows = csv.reader(lines, strict=True, **dialect)
    try:
        header = list(map(name, next(rows)))
        if twice := [key for key in keys if header.count(key) > 1]:
            raise FshardError(f'Line {line} of {file.path} has "{twice[0]}" twice. Rename one.')
        line = above + rows.line_num + 1
        for cells in rows:
            where, line, size = f"Line {line} of {file.path}", above + rows.line_num + 1, 0
            if "".join(cells[len(header) :]).strip():
                raise FshardError(
                    f"{where} has {len(cells)} cells, and the header has {len(header)}. Put "
                    f"double quotes around a cell that holds {dialect['delimiter']!r}."
                )
            # Files that were joined repeat their header.
            if "".join(cells).strip() and list(map(name, cells)) != header:
                fields = dict(zip(header, cells, strict=False))
                yield Record(where, fields, file.done, tabular=True)
    except csv.Error as error:
        raise FshardError(
            f"Line {line} of {file.path} begins a row that is not CSV ({error}). Put double "
            "quotes around the whole of a cell that holds any, and double those within it."
        ) from error


def _find_header(
    file: TextFile, keys: Sequence[str], name: Callable[[str], str]
) -> tuple[int, dict[str, Any]]:
    """How many lines are above the header, and the dialect in which it names one of `keys`."""
    seen: list[str] = []
    for above, line in enumerate(itertools.islice(file.lines(), _TITLE_ROWS)):
        splits = {
            d: next(csv.reader([line], delimiter=d, skipinitialspace=True), []) for d in _DELIMITERS
        }
        for delimiter, cells in splits.items():
            if set(map(name, cells)) & set(keys) and (len(cells) > 1 or not seen):
                # A spreadsheet that has one column leaves the delimiters of others unquoted.
                dialect = {"delimiter": delimiter if len(cells) > 1 else "\x1f"}
                return above, dialect | {"skipinitialspace": f"{delimiter} " in line}
        filled = [[cell for cell in cells if cell.strip()] for cells in splits.values()]
        if all(filled):
            widest = max(filled, key=len)
            seen = widest if len(widest) > len(seen) else seen
            if len(widest) > 1:  # Not a title.
                break
    raise FshardError(
        f'The header of {file.path} has no "{keys[0]}"; it has {quoted(seen) or "no names"}. Name '
        "the column that holds the text with --field, and put the header in the first row. To "
        "read the file as plain text, rename it to .txt."
    )


def _namer(keys: Sequence[str]) -> Callable[[str], str]:
    """Gives a column's name as `keys` has it, whatever its letter case and the space around it."""
    folded = {key.strip().casefold(): key for key in reversed(keys)}
    return lambda cell: folded.get(cell.strip().casefold(), cell)


def _parquet(path: Path, keys: Sequence[str]) -> Iterator[Record]:
    parquet = require("pyarrow.parquet", f"Reading {path}")
    try:
        with path.open("rb") as raw, parquet.ParquetFile(raw) as file:
            # The other columns are not read, but their names help in an error.
            names = dict.fromkeys(file.schema_arrow.names)
            wanted = [name for name in names if name in keys] or list(names)[:1]
            batches = file.iter_batches(256, columns=wanted)
            for number, row in enumerate((row for x in batches for row in x.to_pylist()), 1):
                where, done = f"Row {number} of {path}", number / file.metadata.num_rows
                yield Record(where, names | _checked(where, row), done, tabular=True)
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from error


def quoted(names: Sequence[str] | dict[str, Any]) -> str:
    return first_few(json.dumps(name[:40], ensure_ascii=False) for name in names)
