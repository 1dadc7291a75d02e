"""A plan as text, JSON, a difference, a picture and a profiler's trace."""

import json
import math
import pickle
import re
from unittest import mock
from xml.etree import ElementTree

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import fshard
from fshard.distributed import transport

from support.pool import on

SVG = "{http://www.w3.org/2000/svg}"
ODD = "<b>&\"x'\x07é"
NAMES = ("first", ODD, "last")


def loss(weights, x):
    for name in NAMES:
        x = torch.tanh(x @ weights[name])
    return x.sum()


def arguments(mesh):
    return fshard.shard({name: torch.ones(16, 16) for name in NAMES}, mesh), torch.ones(2, 16)


def jitted(**settings):
    schedule = fshard.Schedule(bucket_bytes=0, **settings)
    return fshard.jit(fshard.value_and_grad(fshard.fsdp(loss)), schedule=schedule)


def planned(**settings):
    return jitted(**settings).plan(*arguments(fshard.abstract_mesh({"shard": 4})))


@pytest.fixture(scope="module")
def plan():
    return planned()


def test_text_gives_each_collective_its_leaves_bytes_steps_and_source_line(plan):
    summary, schedule = str(plan).split("\n\n")
    assert "4 all_gather of 4.0 KiB, 3.0 KiB sent" in summary
    assert "3 reduce_scatter of 3.0 KiB, 2.2 KiB sent" in summary
    rows, first = schedule.splitlines()[1:], plan.collectives[0]
    assert len(rows) == len(plan.collectives)
    assert " ".join(rows[0].split()) == (
        f"{first.start} {first.wait} forward all_gather shard 1.0 KiB float32 "
        f"test_plan_views.py:{loss.__code__.co_firstlineno + 2} first"
    )


def test_json_has_every_collective_exactly(plan):
    data = json.loads(plan.to_json())
    assert data["peak_bytes"] == plan.peak_bytes == sum(data["peak_by_kind"].values())
    for entry, c in zip(data["collectives"], plan.collectives, strict=True):
        lists = {"paths": list(c.paths), "axes": ["shard"]}
        assert entry == vars(c) | lists | {"dtype": "float32"}


def test_a_pickled_plan_shows_the_same(plan):
    copy = pickle.loads(pickle.dumps(plan))
    assert (copy, str(copy), copy.to_svg()) == (plan, str(plan), plan.to_svg())


def test_a_diff_shows_what_was_removed_added_and_moved(plan):
    assert plan.diff(planned()) == ""
    kept = planned(keep_bytes=math.inf)
    gather = rf" +backward +all_gather +shard +1\.0 KiB +float32 +{re.escape(ODD)}$"
    assert re.search(f"^-{gather}", plan.diff(kept), re.MULTILINE)
    assert re.search(rf"^\+{gather}", kept.diff(plan), re.MULTILINE)
    assert "+ 3 all_gather of 3.0 KiB" in plan.diff(kept)
    assert re.search(r"~ .* last: overlaps 2 -> 0 steps", plan.diff(planned(prefetch=0)))
    with pytest.raises(fshard.FshardError, match="another Plan"):
        plan.diff(jitted())


@pytest.mark.parametrize("rates", [{}, {"flops": 1e6, "bandwidth": 1e6, "latency": 1e-4}])
def test_the_picture_is_self_contained_and_keeps_leaf_names_as_text(plan, rates):
    picture = plan.to_svg(**rates)
    elements = list(ElementTree.fromstring(picture).iter())
    assert {x.tag.removeprefix(SVG) for x in elements} == {
        "svg",
        "g",
        "title",
        "rect",
        "text",
        "path",
    }
    texts = {x.text for x in elements if x.tag == f"{SVG}text"}
    assert {"first", "<b>&\"x'\\x07é", "last", "computation", "memory"} <= texts
    tips = [x.text for x in elements if x.tag == f"{SVG}title" and " of " in x.text]
    assert len(tips) == len(plan.collectives)
    assert ("estimated" in picture) == bool(rates)


def test_an_estimate_needs_both_rates(plan):
    with pytest.raises(fshard.FshardError, match="bandwidth=None"):
        plan.to_svg(flops=1e12)


def test_a_plan_of_nothing_can_be_shown():
    plan = fshard.jit(lambda: None).plan()
    assert "no collectives" in str(plan)
    assert json.loads(plan.to_json())["peak_bytes"] == 0
    assert "0 B sent" in plan.to_svg(flops=1, bandwidth=1)


def test_transfers_are_listed_and_resting_shards_take_no_device_memory(plan):
    params, x = arguments(fshard.abstract_mesh({"shard": 4}))
    gradient = fshard.jit(fshard.grad(fshard.offload(fshard.fsdp(loss))))
    offloaded = gradient.plan(fshard.to_host(params), x)
    assert json.loads(offloaded.to_json())["peak_by_kind"]["arguments"] == x.nbytes
    for view in (str(offloaded), offloaded.to_json(), offloaded.to_svg(flops=1, bandwidth=1)):
        assert "fetch" in view and "store" in view


@on(2)
def test_collectives_are_labelled_in_a_profile_and_only_there(mesh, tmp_path):
    step, given, trace = jitted(), arguments(mesh), tmp_path / f"{mesh.rank}.json"
    with mock.patch.object(transport, "record_function", side_effect=AssertionError):
        step(*given)
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        step(*given)
        fshard.gather(given[0]["last"])
    profiler.export_chrome_trace(str(trace))
    events = sorted(json.loads(trace.read_text())["traceEvents"], key=lambda x: x.get("ts", 0))
    labels = [x["name"] for x in events if x["name"].startswith("fshard::")]
    kinds = [f"fshard::{c.kind}" for c in step.plan(*given).collectives] + ["fshard::all_gather"]
    assert [x.split()[0] for x in labels if " start" in x] == kinds
    assert labels[:2] == ["fshard::all_gather start first", "fshard::all_gather wait first"]
    assert labels[-1] == "fshard::all_gather wait last"
    assert len(labels) == 2 * len(kinds)
