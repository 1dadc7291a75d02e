import json
from xml.etree import ElementTree

import pytest

from fshard.cli import llama
from fshard.cli.main import main
from fshard.cli.plan import step as plan_models
from fshard.plan.analysis.hardware import GPUS, Cluster

from support.versions import RECORDABLE_EXPERTS

LLAMA = {
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "tie_word_embeddings": True,
}


@pytest.fixture
def report(capsys, monkeypatch):
    monkeypatch.setattr(plan_models, "_BUILT_IN", llama.Config(64, 64, layers=3, heads=2))

    def run(*words, status=0):
        small = ["--length=64", "--bucket-bytes=0", "--precision=fp32"]
        assert main(["plan", "--json", *small, *words]) == status
        return json.loads(capsys.readouterr().out)

    return run


def test_a_config_is_planned_with_its_ties_on_a_hybrid_mesh(report, tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps(LLAMA))
    words = f"--model={config}", "--ranks=1024", "--replicas=16", "--precision=bf16", "--remat"
    found = report(*words)
    assert found["parameters"] == 64 * 64 + 4 * 64 * 64 + 3 * 64 * 128 + 3 * 64
    kinds = found["peak_by_kind"]
    assert kinds["parameters"] == 4 * found["parameters"] // 64
    assert kinds["moments"] == 2 * kinds["parameters"] + 8
    assert sum(kinds.values()) == found["peak_bytes"]
    assert {(c["kind"], *c["axes"], c["dtype"]) for c in found["plan"]["collectives"]} == {
        ("all_gather", "shard", "bfloat16"),
        ("reduce_scatter", "shard", "float32"),
        ("all_reduce", "shard", "float32"),  # The norm, for clipping.
        ("all_reduce", "replicate", "float32"),
        ("all_reduce", "replicate", "shard", "float32"),
    }


WIDE = {"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008}
WIDE |= {"model_type": "llama", "num_hidden_layers": 8, "num_attention_heads": 32}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "batch", "length"), [(WIDE, 2, 4096), ({"model_type": "gpt2"}, 16, 1024)]
)
def test_what_remat_needs_is_enough_in_bfloat16(config, batch, length, tmp_path, capsys):
    (path := tmp_path / "config.json").write_text(json.dumps(config))

    def planned(flag):
        words = f"--model={path}", f"--batch={batch}", f"--length={length}", flag
        assert main(["plan", "--json", "--hardware=h100", *words]) == 0
        return json.loads(capsys.readouterr().out)

    by_hand = planned("--remat")
    ours = planned(f"--memory={by_hand['peak_bytes']}")
    assert ours["fits"] and ours["plan"]["flops"] < by_hand["plan"]["flops"]


@pytest.mark.slow
def test_less_memory_takes_more_time_and_then_fails(report):
    roomy, nothing = report("--memory=1GB"), report("--memory=1KiB", status=1)
    assert not roomy["settings"]["remat"] and roomy["settings"]["keep_bytes"] == "inf"
    tight = report(f"--memory={(least := nothing['plan']['budget']['needs'])}")
    assert tight["settings"]["remat"] and tight["fits"] and nothing["fits"] is False
    assert tight["peak_bytes"] <= least < report()["peak_bytes"] < roomy["peak_bytes"]
    assert tight["estimate"]["seconds"] > roomy["estimate"]["seconds"]


def test_tensor_and_expert_axes(report, tmp_path):
    config = LLAMA | {"model_type": "mixtral", "num_local_experts": 4} | RECORDABLE_EXPERTS
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_key_value_heads": 2}))
    found = report(f"--model={tmp_path}", "--tensor-parallel=2", "--expert-parallel=2")
    assert found["axes"] == {"shard": 2, "expert": 2, "tensor": 2}
    plain = {(c["kind"], *c["axes"]) for c in found["plan"]["collectives"] if not c["paths"]}
    assert ("all_reduce", "tensor") in plain and any(axes == ["expert"] for _, *axes in plain)


def test_the_text_labels_its_estimate_and_a_picture_is_written(report, capsys, tmp_path):
    picture = tmp_path / "plan.svg"
    assert main(["plan", "--length=8", "--memory=1", "--schedule", f"--svg={picture}"]) == 1
    text = capsys.readouterr().out
    for words in ("AdamW moments", "Estimated step time", "not measured", "Nothing fits", "embed"):
        assert words in text
    assert "layers.0.query" in "".join(ElementTree.parse(picture).getroot().itertext())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--ranks=6", "--replicas=4"], "do not split into 4 replicas"),
        (["--ranks=6", "--tensor-parallel=4"], "a multiple of the product"),
        (["--expert-parallel=2"], "follow a model's own plan"),
        (["--flops=0"], "Cannot estimate time"),
        (["--prefetch=0.5"], "prefetch is 0.5"),
        (["--model={empty}"], "Cannot build a causal language model"),
        (["--model={empty}/config.json"], "does not exist"),
        (["--length=8", "--svg={empty}/no/plan.svg"], "Cannot write"),
    ],
)
def test_bad_options_get_one_clear_line(report, capsys, tmp_path, words, message):
    assert main(["plan", *(word.format(empty=tmp_path) for word in words)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("word", ["--memory=lots", "--ranks=0", "--keep-bytes=-1"])
def test_a_malformed_number_is_a_usage_error(capsys, word):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", word])
    assert "is not a" in capsys.readouterr().err


@pytest.mark.slow
def test_hardware_brings_a_gpus_kernels_buckets_and_links(capsys, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8}
    (config := tmp_path / "config.json").write_text(json.dumps(LLAMA | sizes))

    def report(*words):
        assert main(["plan", "--json", f"--model={config}", "--length=16384", *words]) == 0
        return json.loads(capsys.readouterr().out)

    cpu, h100, h200, a100 = report(), *(report(f"--hardware={x}") for x in ("h100", "h200", "a100"))
    assert h100["peak_bytes"] < 16384**2 * 8  # Less than the attention scores alone would take.
    assert len(h100["plan"]["collectives"]) < len(cpu["plan"]["collectives"]) / 2
    scalars = [c for c in h100["plan"]["collectives"] if c["kind"] == "all_reduce"]
    assert len(scalars) == 2  # The loss, and the norm for clipping.
    assert h200["estimate"]["seconds"] < h100["estimate"]["seconds"] < a100["estimate"]["seconds"]
    slow = report("--hardware=h100", "--bandwidth=1GB")["estimate"]
    assert slow["bandwidth"] == 1e9 and slow["waiting"] > 10 * h100["estimate"]["waiting"]


def test_a_ring_is_slower_between_hosts_and_its_latency_grows_with_its_ranks():
    def simple(names, **axes):
        return Cluster(GPUS["h100"], tuple(axes.items())).rings(names)[-1]

    assert simple(["shard"], shard=8) == pytest.approx((8.4e-6 + 7 * 3.4e-6, 390e9))
    latency, rate = simple(["shard"], shard=1024)
    assert latency == pytest.approx(8.4e-6 + 896 * 3.4e-6 + 127 * 14e-6)
    assert 0.68 < rate / 390e9 < 0.87
    assert simple(["shard"], replicate=128, shard=8) == simple(["shard"], shard=8)
    assert simple(["replicate"], replicate=128, shard=8)[1] < 50e9  # One adapter on each host.
