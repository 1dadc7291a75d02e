"""Tokenizers that take their text a piece at a time, and give the tokens of the whole."""

import functools
import hashlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fshard import FshardError
from fshard.cli.train.data import chat_template
from fshard.cli.train.data.conversation import Conversation
from fshard.cli.train.data.dataset import Text

_BATCH = 2**17
"""Characters tokenized at once. Each takes over a hundred bytes meanwhile."""
_CONTEXT = 2**10
"""No character is taken to affect a token that is further away than this."""
_WORD_END = re.compile(r"(?<=\w)(?=\W)")

Encode = Callable[[list[str]], list[list[int]]]


@dataclass(frozen=True)
class Tokenizer:
    """`identity` differs between any two that could give different tokens.

    `documents` yields the tokens of all texts in a row, at least once for each batch that it takes.
    """

    identity: Callable[[], str]
    dtype: str
    documents: Callable[[Iterable[Text]], Iterator[Any]]
    conversation: Callable[[Conversation], tuple[list[int], NDArray[np.bool_]]]
    decode: Callable[[list[int]], str]


def bytewise() -> Tokenizer:
    """A token for each byte, and a newline between documents."""

    def documents(texts: Iterable[Text]) -> Iterator[NDArray[np.uint8]]:
        between = ""
        for text, continued in texts:
            yield np.frombuffer((between + text).encode(), np.uint8)
            between = "" if continued else "\n"

    def refuse(chat: Conversation) -> Any:
        raise FshardError(
            f"{chat.where} is a conversation, which needs a chat template. Pass --model an "
            "instruction-tuned model, or name a key that holds plain text with --field."
        )

    def decode(tokens: list[int]) -> str:
        return bytes(tokens).decode(errors="replace")

    return Tokenizer(lambda: "bytes", "uint8", documents, refuse, decode)


def from_transformers(name: str, tokenizer: Any) -> Tokenizer:
    """Each document has the tokenizer's special tokens, and ends with its end-of-text token."""
    return Tokenizer(
        identity=functools.partial(_identity, tokenizer),
        dtype="int32",
        documents=functools.partial(_documents, tokenizer),
        conversation=functools.partial(chat_template.encode, name, tokenizer),
        decode=tokenizer.decode,
    )


def _identity(tokenizer: Any) -> str:
    sample = tokenizer("A sample, 123.\n")["input_ids"]  # A call resets padding and truncation.
    fast = tokenizer.is_fast
    rules = tokenizer.backend_tokenizer.to_str() if fast else sorted(tokenizer.get_vocab().items())
    special = sorted(tokenizer.special_tokens_map.items()), tokenizer.split_special_tokens
    parts = type(tokenizer).__name__, sample, rules, special, tokenizer.chat_template
    return hashlib.blake2b(repr(parts).encode()).hexdigest()


def _documents(tokenizer: Any, texts: Iterable[Text]) -> Iterator[list[int]]:
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    closing = _closing_tokens(tokenizer)

    def encode(batch: list[str]) -> list[list[int]]:
        found = tokenizer(batch, return_attention_mask=False, verbose=False)["input_ids"]
        return [ids[: len(ids) - len(closing)] for ids in found]

    for batch in _batches(_segments(encode, texts)):
        tokens: list[int] = []
        for segment, ids in zip(batch, encode([x.text for x in batch]), strict=True):
            tokens += ids[segment.overlap :]
            if segment.last:
                tokens += closing if (ids + closing)[-1:] == end else closing + end
        yield tokens


def _closing_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer adds after any text."""
    word = next(filter(None, map(str.strip, _words(tokenizer))))
    bare, whole = (tokenizer(word, add_special_tokens=x)["input_ids"] for x in (False, True))
    start = next(i for i in range(len(whole) + 1) if whole[i : i + len(bare)] == bare)
    return list(whole[start + len(bare) :])


def _words(tokenizer: Any) -> Iterator[str]:
    return (tokenizer.decode([i], skip_special_tokens=True) for i in range(len(tokenizer)))


@dataclass(frozen=True)
class _Segment:
    """A part of a document. Its first `overlap` tokens belong to the part before."""

    text: str
    overlap: int
    last: bool


def _segments(encode: Encode, texts: Iterable[Text]) -> Iterator[_Segment]:
    """Cuts long documents, only where that changes no token."""
    pending, overlap = "", 0
    for text, continued in texts:
        for at in range(0, len(text), _BATCH):
            pending += text[at : at + _BATCH]
            if len(pending) > _BATCH + 3 * _CONTEXT and (found := _cut(encode, pending)):
                yield _Segment(pending[: found[0]], overlap, last=False)
                pending, overlap = pending[found[0] - _CONTEXT :], found[1]
        if not continued:
            yield _Segment(pending, overlap, last=True)
            pending, overlap = "", 0


def _cut(encode: Encode, text: str) -> tuple[int, int] | None:
    """A place near the end that no token spans, and how many tokens the context before it has."""
    ends = _WORD_END.finditer(text, len(text) - 2 * _CONTEXT, len(text) - _CONTEXT)
    for at in (match.start() for match in itertools.islice(ends, 16)):
        left, both = encode([text[at - _CONTEXT : at], text[at - _CONTEXT :]])
        if both[: len(left)] == left:
            return at, len(left)
    return None


def _batches(segments: Iterable[_Segment]) -> Iterator[list[_Segment]]:
    batch, size = [], 0
    for segment in segments:
        batch.append(segment)
        size += len(segment.text)
        if size >= _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
