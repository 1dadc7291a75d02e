"""The public names and signatures. A line of fixtures/public.txt may gain options, and no more."""

import inspect
import re
from pathlib import Path

import torch

import fshard

HERE = Path(__file__).parents[1]
MEMBERS = {
    "Mesh": ["rank", "size", "device"],
    "Sharded": ["shape", "ndim", "dtype", "local"],
    "Plan": ["collectives", "transfers", "peak_bytes", "to_json", "to_svg", "diff"],
}


def public(module=fshard, prefix=""):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public(value, f"{name}.")
        else:
            yield prefix + name, value


def line(name, value):
    if inspect.isclass(value) and value is not fshard.Schedule:
        return name
    signature = inspect.signature(value)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return f"{name}{inspect.Signature(bare)}"


def test_names_and_signatures_are_those_that_were_released():
    released = (HERE / "fixtures" / "public.txt").read_text().splitlines()
    assert [line(*entry) for entry in public()] == released


def test_public_classes_keep_their_members():
    mesh = fshard.abstract_mesh({"shard": 2})
    x = fshard.shard(torch.ones(2), mesh)
    examples = {"Mesh": mesh, "Sharded": x, "Plan": fshard.jit(fshard.gather).plan(x)}
    for name, members in MEMBERS.items():
        assert isinstance(examples[name], getattr(fshard, name))
        assert [member for member in members if not hasattr(examples[name], member)] == []


def test_the_reference_lists_every_name():
    listed = set(re.findall(r"`([\w.]+)", (HERE.parent / "docs" / "api.md").read_text()))
    assert {name for name, _ in public()} <= listed
