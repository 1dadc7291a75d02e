"""The public names and signatures. A line of fixtures/public.txt may gain options, and no more."""

import contextlib
import doctest
import importlib.metadata
import inspect
import re
from pathlib import Path

import torch

import fshard

from support.pool import on
from support.training import python_blocks, save_tiny_llama

HERE = Path(__file__).parents[1]
MEMBERS = {
    "Mesh": ["rank", "size", "device"],
    "Sharded": ["shape", "ndim", "dtype", "local", "numel", "offsets"],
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


def test_the_reference_lists_every_name_with_its_real_signature():
    page = (HERE.parent / "docs" / "api.md").read_text()
    spans = {span.replace('"', "'") for span in re.findall(r"`([^`\n]+)`", page)}
    shown = (re.sub(r"=Schedule\(prefetch.*?None\)", "=Schedule()", line(*x)) for x in public())
    assert [entry for entry in shown if entry not in spans] == []
    assert "__version__" in spans and fshard.__version__ == importlib.metadata.version("fshard")


def test_docstrings_give_arguments_result_and_an_example():
    for name, value in public():
        if inspect.isfunction(value) or value is fshard.Schedule:
            text, signature = inspect.getdoc(value), inspect.signature(value)
            section = text.partition("Args:")[2].partition("\n\n")[0]
            entries = re.findall(r"^    (\w[\w, ]*): ", section, re.MULTILINE)
            assert set(", ".join(entries).split(", ")) == set(signature.parameters), name
            assert ("Returns:" in text) == (signature.return_annotation is not None), name
            assert ">>> " in text, name


@on(2)
def test_the_examples_in_docstrings_run(mesh, tmp_path):
    scope = {"mesh": mesh}
    exec("\n".join(python_blocks(HERE.parent / "docs" / "api.md")), scope)
    with contextlib.chdir(tmp_path):
        if mesh.rank == 0:
            save_tiny_llama("my-model")
        for name, value in public():
            examples = doctest.DocTestParser().get_doctest(value.__doc__, scope, name, None, None)
            report = []
            assert not doctest.DocTestRunner().run(examples, out=report.append).failed, report
