"""The public names: calls written for the release still bind, and each is documented."""

import contextlib
import doctest
import importlib.metadata
import inspect
import operator
import re
from pathlib import Path

import pytest
import torch

import fshard

from support.pool import on
from support.training import python_blocks, save_tiny_llama

HERE = Path(__file__).parents[1]
RELEASED = (HERE / "fixtures" / "released" / "signatures.txt").read_text().splitlines()
"""Written from commit c746205. Like everything in that folder, it is never edited."""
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


LEFT_TO_THE_PLANNER = {"prefetch", "bucket_bytes", "keep_bytes"}
"""Fields of `Schedule` whose default may be `None`, which stands for the released value."""


def signature_of(text):
    scope = {"Schedule": fshard.Schedule}
    exec(f"def f{text}: pass", scope)
    return inspect.signature(scope["f"])


def calls_of(signature):
    """The shortest call, and the fullest by position and by keyword. Each value is its own name."""

    def names(*kinds):
        return [name for name, p in signature.parameters.items() if p.kind.name in kinds]

    def keywords(*kinds):
        return {name: name for name in names(*kinds, "VAR_KEYWORD")}

    required = {name for name, p in signature.parameters.items() if p.default is p.empty}
    positions = names("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
    yield (
        [name for name in positions if name in required],
        {name: name for name in names("KEYWORD_ONLY") if name in required},
    )
    yield positions + names("VAR_POSITIONAL"), keywords("KEYWORD_ONLY")
    yield names("POSITIONAL_ONLY"), keywords("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")


def assert_calls_bind_alike(old, new):
    for args, kwargs in calls_of(old):
        then, now = old.bind(*args, **kwargs), new.bind(*args, **kwargs)
        then.apply_defaults()
        now.apply_defaults()
        for name, value in then.arguments.items():
            left_out = name not in kwargs and name in LEFT_TO_THE_PLANNER
            assert now.arguments.get(name, "gone") in (value, *([None] if left_out else [])), name


@pytest.mark.parametrize("entry", RELEASED, ids=lambda entry: entry.partition("(")[0])
def test_calls_of_a_released_name_still_bind(entry):
    name = entry.partition("(")[0]
    value = operator.attrgetter(name)(fshard)
    if name == entry:
        assert inspect.isclass(value)
    else:
        assert_calls_bind_alike(signature_of(entry.removeprefix(name)), inspect.signature(value))


@pytest.mark.parametrize(
    "broken",
    [
        "(b, a=1, *, c=2)",
        "(a, /, b=1, *, c=2)",
        "(a, *, b=1, c=2)",
        "(a, b, *, c=2)",
        "(a, b=1)",
        "(a, b=1, *, c=3)",
        "(a, b=1, *, c=2, d)",
    ],
)
def test_the_check_of_calls_allows_new_options_and_no_other_change(broken):
    old = signature_of("(a, b=1, *, c=2)")
    assert_calls_bind_alike(old, signature_of("(a, b=1, c=2, *, d=3)"))
    with pytest.raises((AssertionError, TypeError)):
        assert_calls_bind_alike(old, signature_of(broken))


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
