"""Tokenizers that take their text a piece at a time, and give the tokens of the whole."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fshard import FshardError
from fshard.cli.train.data import chat_template, sequences
from fshard.cli.train.data.conversation import Conversation
from fshard.cli.train.data.dataset import Text

_BATCH = 2**17
"""Characters tokenized at once. Each takes over a hundred bytes meanwhile."""
_CONTEXT = 2**10
"""No character is taken to affect a token that is further away than this."""
_LONGEST_TOKEN = 2**7
_MOST_UNCUT = 2**22

Encode = Callable[[list[str]], list[list[int]]]


@dataclass(frozen=True)
class Tokenizer:
    """`identity` differs between any two that could give different tokens.

    `documents` yields the tokens of all texts in a row, at least once for each batch that it takes.
    `opening` is the text of the token that it puts before each of them, if any.
    """

    identity: Callable[[], str]
    dtype: str
    documents: Callable[[Iterable[Text]], Iterator[Any]]
    conversation: Callable[[Conversation], Iterator[sequences.Sequence]]
    decode: Callable[[list[int]], str]
    opening: str | None = None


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


def from_transformers(name: str, tokenizer: Any, stop_ids: Iterable[int] = ()) -> Tokenizer:
    """Each document has the tokenizer's special tokens, and ends with its end-of-text token.

    `stop_ids` are the tokens at which the model stops generating, besides that one.
    """
    special = chat_template.special_tokens(tokenizer, stop_ids)
    opens = tokenizer("")["input_ids"][:1] == [tokenizer.bos_token_id]

    def conversation(chat: Conversation) -> Iterator[sequences.Sequence]:
        template = chat_template.for_conversation(name, tokenizer, special, chat)
        return sequences.sequences(template, functools.partial(_bare_tokens, tokenizer))

    return Tokenizer(
        identity=functools.partial(_identity, tokenizer, special.stops),
        dtype="int32",
        documents=functools.partial(_documents, tokenizer, opens=opens),
        conversation=conversation,
        decode=tokenizer.decode,
        opening=tokenizer.bos_token if opens else None,
    )


def _identity(tokenizer: Any, stops: tuple[str, ...]) -> str:
    sample = tokenizer("A sample, 123.\n")["input_ids"]  # A call resets padding and truncation.
    fast = tokenizer.is_fast
    rules = tokenizer.backend_tokenizer.to_str() if fast else sorted(tokenizer.get_vocab().items())
    special = sorted(tokenizer.special_tokens_map.items()), tokenizer.split_special_tokens
    parts = type(tokenizer).__name__, sample, rules, special, tokenizer.chat_template, stops
    return hashlib.blake2b(repr(parts).encode()).hexdigest()


def _documents(tokenizer: Any, texts: Iterable[Text], *, opens: bool) -> Iterator[list[int]]:
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    closing, twice = _closing_tokens(tokenizer), [tokenizer.bos_token_id] * 2

    def encode(batch: list[str]) -> list[list[int]]:
        found = tokenizer(batch, return_attention_mask=False, verbose=False)["input_ids"]
        found = (ids[1:] if opens and ids[:2] == twice else ids for ids in found)
        return [ids[: len(ids) - len(closing)] for ids in found]

    def ended(ids: list[int]) -> list[int]:
        return ids + closing if (ids + closing)[-1:] == end else ids + closing + end

    def whole(batch: list[str]) -> list[int]:
        return [token for ids in encode(batch) for token in ended(ids)] if batch else []

    short, size, texts = list[str](), 0, iter(texts)
    for first in texts:
        is_long = first.continued or len(first.text) > _BATCH
        if not is_long:
            short.append(first.text)
            size += len(first.text)
        if is_long or size >= _BATCH:
            yield whole(short)
            short, size = [], 0
        if is_long:
            for ids, is_last in _parts(encode, itertools.chain([first], texts)):
                yield ended(ids) if is_last else ids
    yield whole(short)


def _bare_tokens(tokenizer: Any, text: str) -> NDArray[np.int32]:
    def encode(batch: list[str]) -> Any:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return tokenizer(batch, **options)["input_ids"]

    return np.concatenate([np.array(ids, np.int32) for ids, _ in _parts(encode, [Text(text)])])


def _closing_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer adds after any text."""
    word = next(filter(None, map(str.strip, _words(tokenizer))))
    bare, whole = (tokenizer(word, add_special_tokens=x)["input_ids"] for x in (False, True))
    start = next(i for i in range(len(whole) + 1) if whole[i : i + len(bare)] == bare)
    return list(whole[start + len(bare) :])


def _words(tokenizer: Any) -> Iterator[str]:
    return (tokenizer.decode([i], skip_special_tokens=True) for i in range(len(tokenizer)))


class _Cut(NamedTuple):
    """The text from `start` on gives the tokens `overlap`, which end those that come `before`."""

    start: int
    overlap: list[int]
    before: list[int]


def _parts(encode: Encode, texts: Iterable[Text]) -> Iterator[tuple[list[int], bool]]:
    """The tokens of the first document a part at a time, each with whether it is the last.

    Each part begins with some of the one before, for context. A cut stands only if the next part
    gives the same tokens for that. Otherwise the two are tokenized as one.
    """
    text, skip, enough = "", 0, _BATCH
    cut: _Cut | None = None
    for block, is_last in _blocks(texts):
        text += block
        if len(text) < enough and not is_last:
            continue
        (ids,) = encode([text[cut.start :]]) if cut else [[]]
        if cut and ids[: len(cut.overlap)] == cut.overlap:
            yield cut.before[skip:], False
            text, skip, growth = text[cut.start :], len(cut.overlap), _BATCH
        elif len(text) > _MOST_UNCUT:
            raise FshardError(
                f"The text at {text[-30:]!r} runs for more than {_MOST_UNCUT:,} characters with no "
                "place at which the tokenizer can cut it. Break it up with spaces."
            )
        else:  # If this happens again and again, doubling keeps the time linear.
            (ids,), growth = encode([text]), len(text)
        if is_last:
            yield ids[skip:], True
            return
        cut, enough = _find_cut(encode, text, ids), len(text) + growth


def _blocks(texts: Iterable[Text]) -> Iterator[tuple[str, bool]]:
    for text, continued in texts:
        for at in range(0, max(len(text), 1), _BATCH):
            yield text[at : at + _BATCH], not continued and at + _BATCH >= len(text)


def _find_cut(encode: Encode, text: str, ids: list[int]) -> _Cut | None:
    """A cut before the last tokens, which more text may change.

    In a run of one character, the next part has the same tokens only if it starts where one does.
    """
    left = len(encode([text[-_CONTEXT:]])[0])
    for start in range(len(text) - 3 * _CONTEXT, len(text) - 3 * _CONTEXT + _LONGEST_TOKEN):
        (part,) = encode([text[start:]])
        if len(part) > left and part[-left - 1 :] == ids[-left - 1 :]:
            return _Cut(start, part[: len(part) - left], ids[: len(ids) - left])
    return None
