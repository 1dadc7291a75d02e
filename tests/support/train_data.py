"""Data for `fshard train`, and its batches as plain PyTorch would take them."""

import json

import numpy as np
import torch
import torch.nn.functional as F

from fshard.cli.train.data import batches, cache
from fshard.cli.train.data.dataset import DataFiles, find_files


def windows(tokens, length):
    """Rows of `length + 1` tokens: those to train on, and the last twentieth."""
    rows = torch.tensor(list(tokens)).unfold(0, length + 1, length)
    return rows.tensor_split([-max(1, len(rows) // 20)])


def in_order(rows, size, steps):
    """The first batches of a run with seed 0."""
    return [rows[batches.numbers_at(len(rows), size, 0, step + 1)] for step in range(steps)]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def source(*paths, **options):
    return DataFiles(tuple(find_files(paths)[0]), **options)


def tokenized(source, tokenizer):
    work = cache.tokenize(source, tokenizer)
    while True:
        try:
            next(work)
        except StopIteration as finished:
            return finished.value


def answer_losses(model, chats):
    """Each chat goes through the model alone. It is `(tokens, which are the assistant's)`."""
    losses = []
    for tokens, said in chats:
        tokens, said = torch.tensor(tokens), torch.tensor(said[1:])
        logits = model(tokens[None]).logits[0, :-1]
        losses.append(F.cross_entropy(logits[said], tokens[1:][said], reduction="none"))
    return torch.cat(losses)


def plain_steps(model, losses, rates):
    """The command's recipe, by `torch.optim`. Each of `losses` computes one step's."""
    parameters = [x for x in model.parameters() if x.requires_grad]
    adamw, found = torch.optim.AdamW(parameters, betas=(0.9, 0.95)), []
    for compute, rate in zip(losses, rates, strict=True):
        (loss := compute()).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        adamw.param_groups[0]["lr"] = rate
        adamw.step()
        adamw.zero_grad()
        found.append(loss.item())
    return found


def chatml(encode, messages):
    """Tokens in the ChatML format, put together by hand, and which of them the assistant says."""
    tokens, said = [], []
    for message in messages:
        head = encode(f"<|im_start|>{message['role']}\n")
        body = encode(f"{message['content']}<|im_end|>")
        tokens += head + body + encode("\n")
        said += [False] * len(head) + [message["role"] == "assistant"] * len(body) + [False]
    return tokens[:-1], said[:-1]


def packed_batches(chats, length, size, steps):
    """The conversations in each of the first batches of a run with seed 0."""
    rows = batches.best_fit(np.array([len(tokens) for tokens, _ in chats]), length).tolist()
    numbers = (batches.numbers_at(max(rows) + 1, size, 0, step + 1) for step in range(steps))
    return [
        [x for n in some for x, row in zip(chats, rows, strict=True) if row == n]
        for some in numbers
    ]


CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def chat_tokenizer(template=CHATML):
    """A token for each byte, for each of the two markers, and for a few words."""
    import tokenizers
    import transformers

    bytewise = tokenizers.ByteLevelBPETokenizer()
    words = ["user\nassistant\nsystem\n", "the rank shard step saves gathers loads"]
    bytewise.train_from_iterator(words, 320, 1, False, ["<|im_start|>", "<|im_end|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(bytewise.to_str()),
        eos_token="<|im_end|>",
        chat_template=template,
    )
