"""How the cost of one record of `fshard train` grows with its size, up to its limits and past them.

    python -m benchmarks.records [--only growth|limits] [--model NAME]

Times are CPU seconds, the least of several runs in which the two sizes take turns. The address
space is capped at the stated limit above what the process had. Linux only. It exits with 1 if ten
times the size takes more than twelve times the time, or if a record is wrongly read or refused.
"""

import argparse
import collections
import gzip
import json
import os
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import transformers

from benchmarks import gauges
from benchmarks.report import MIB, markdown
from fshard import FshardError
from fshard.cli.train.data import cache
from fshard.cli.train.data.conversation import MOST_WRITTEN
from fshard.cli.train.data.dataset import DataFiles
from fshard.cli.train.data.formats import MOST_CHARACTERS, MOST_VALUES
from fshard.cli.train.data.tokenizer import Tokenizer, from_transformers

CAP, MOST_RATIO, REPEATS = 1024 * MIB, 12, 5


class Cost(NamedTuple):
    seconds: float
    peak: int
    refused: bool


def chat(turns: int) -> str:
    pair = [
        {"role": "user", "content": "Which rank saves the shard?"},
        {"role": "assistant", "content": "Each rank saves its own."},
    ]
    return json.dumps({"messages": pair * turns})


def document(text: str) -> str:
    return json.dumps({"text": text}, ensure_ascii=False)


def bases(count: int) -> str:
    return "".join(random.Random(0).choices("ACGT", k=count))


GROWTH: dict[str, tuple[str, int, Callable[[int], str]]] = {
    "Turns": ("jsonl", 50, chat),
    "More turns": ("jsonl", 500, chat),
    "Characters without a space": ("jsonl", 300_000, lambda n: document(bases(n))),
    "The same in an answer": (
        "jsonl",
        300_000,
        lambda n: json.dumps({"prompt": "Write", "completion": bases(n)}),
    ),
    "One character, repeated": ("jsonl", 300_000, lambda n: document("-" * n)),
    "Blank lines": ("txt", 200_000, lambda n: "a" + "\n" * n + "b"),
}


def at_the_limits() -> Iterator[tuple[str, bool, bytes]]:
    """Each record's name, whether it must be refused, and its file."""

    def zipped(start: str, unit: str, count: int, end: str) -> bytes:
        head, body, tail = (gzip.compress(x.encode()) for x in (start, unit * 2**20, end))
        return head + body * count + tail

    # One emoji makes Python keep four bytes for every character.
    word, answer = " internationally", '{"prompt": "Write", "completion": "😀'
    rest = word * (2**20 - 8) + '"}'
    yield "A document", False, zipped('{"text": "😀', word, MOST_CHARACTERS // 2**24 - 1, rest)
    yield "An answer", False, zipped(answer, word, MOST_WRITTEN // 2**24 - 1, rest)
    keys = {f"key {n}": n + 0.5 for n in range(MOST_VALUES - 1)}
    yield "Values", False, json.dumps({"text": "a"} | keys).encode()
    del keys
    yield "A line of 600 MiB", True, zipped('{"text": "', "word ", 120, '"}')
    yield "The same in an array", True, zipped('[{"text": "', "word ", 120, '"}]')
    yield "20 million empty lists", True, zipped('{"text": [', "[],", 20, "[]]}")
    yield "A million levels", True, zipped('{"text": ', "[", 1, "")
    yield "An answer of 64 MiB", True, zipped(answer, word, 3, rest)
    yield "200,000 messages", True, chat(100_000).encode()


def measure(path: Path, tokenizer: Tokenizer) -> Cost:
    os.utime(path)  # So that the cache does not have it.
    gauges.forget_peak()
    before, began, refused = gauges.resident("VmRSS"), time.process_time(), False
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (gauges.resident("VmSize") + CAP, limits[1]))
    try:
        collections.deque(cache.tokenize(DataFiles((path,)), tokenizer), maxlen=0)
    except FshardError:
        refused = True
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    return Cost(time.process_time() - began, gauges.resident() - before, refused)


def growth(folder: Path, tokenizer: Tokenizer) -> bool:
    table = [["Record", "Size", "Time, s", "Ten times the size, s", "Ratio", "Peak, MiB"]]
    table, within = [*table, ["---"] + ["--:"] * 5], True
    for name, (suffix, size, make) in GROWTH.items():
        paths = [folder / f"{n}.{suffix}" for n in (size, 10 * size)]
        for path in paths:
            path.write_text(make(int(path.stem)))
        runs = [[measure(path, tokenizer) for path in paths] for _ in range(REPEATS)]
        small, large = map(min, zip(*runs, strict=True))
        ratio = large.seconds / small.seconds
        within &= ratio <= MOST_RATIO and not large.refused
        times = f"{small.seconds:.3f}", f"{large.seconds:.3f}", f"{ratio:.1f}"
        table.append([name, f"{size:,}", *times, f"{large.peak / MIB:.0f}"])
    print(markdown(table), end="\n\n")
    return within


def limits(folder: Path, tokenizer: Tokenizer) -> bool:
    table, within = [["Record", "Is", "Time, s", "Peak, MiB"], ["---", "---", "--:", "--:"]], True
    for name, is_too_large, data in at_the_limits():
        (path := folder / "record.json").write_bytes(data)
        cost = measure(path, tokenizer)
        within &= cost.refused == is_too_large
        fate = "refused" if cost.refused else "read"
        table.append([name, fate, f"{cost.seconds:.1f}", f"{cost.peak / MIB:.0f}"])
    print(markdown(table))
    return within


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", choices=["growth", "limits"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    tokenizer = from_transformers("it", transformers.AutoTokenizer.from_pretrained(options.model))
    parts = [part for part in (growth, limits) if options.only in (None, part.__name__)]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        passed = [part(Path(scratch), tokenizer) for part in parts]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
