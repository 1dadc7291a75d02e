import json
from xml.etree import ElementTree

import pytest

from fshard.cli import llama
from fshard.cli.main import main
from fshard.cli.plan import step as plan_models
from fshard.plan.analysis.hardware import GPUS, Cluster

from support.pool import long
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


@pytest.mark.slow
def test_a_base_in_4_bits_is_held_and_gathered_packed(report, tmp_path, capsys):
    (config := tmp_path / "config.json").write_text(json.dumps(LLAMA | {"hidden_size": 256}))
    words = f"--model={config}", "--ranks=2", "--lora=2"
    plain, packed = report(*words), report(*words, "--quantize=nf4")
    assert packed["parameters"] == plain["parameters"]
    assert packed["peak_by_kind"]["frozen"] < plain["peak_by_kind"]["frozen"] / 5
    assert packed["sent_bytes"] < plain["sent_bytes"] / 4
    assert main(["plan", f"--model={config}", "--quantize=nf4"]) != 0
    assert "cannot be trained" in capsys.readouterr().err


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
        ("all_reduce", "shard", "float32"),  # For clipping: the largest element, and the norm.
        ("all_reduce", "shard", "int64"),
        ("all_reduce", "replicate", "float32"),
        ("all_reduce", "replicate", "shard", "float32"),
    }


WIDE = {"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008}
WIDE |= {"model_type": "llama", "num_hidden_layers": 8, "num_attention_heads": 32}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "batch", "length"), [long(WIDE, 2, 4096), ({"model_type": "gpt2"}, 16, 1024)]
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


def test_lora_trains_only_adapters_on_a_narrow_base(report, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    found = report(f"--model={tmp_path}", "--lora=8", "--precision=bf16", "--remat")
    base, adapters = 64 * 64 + 4 * 64 * 64 + 3 * 64 * 128 + 3 * 64, 8 * (4 * 128 + 3 * 192)
    kinds = found["peak_by_kind"]
    assert (kinds["parameters"], kinds["frozen"]) == (4 * adapters // 8, 2 * base // 8)
    assert found["parameters"] == base + adapters and sum(kinds.values()) == found["peak_bytes"]
    reductions = [c for c in found["plan"]["collectives"] if c["kind"] == "reduce_scatter"]
    assert {"lora_" in path for c in reductions for path in c["paths"]} == {True}


@pytest.mark.slow
def test_offload_and_microbatches_lower_the_peak_each_in_its_own_way(report):
    usual = report("--batch=4", "--ranks=2")
    offloaded = report("--batch=4", "--ranks=2", "--offload=host")
    state = {kind: usual["peak_by_kind"][kind] for kind in ("parameters", "moments")}
    assert offloaded["offloaded"] == state and not usual["offloaded"]
    assert offloaded["peak_bytes"] < usual["peak_bytes"] - 0.9 * sum(state.values())
    assert sum(offloaded["peak_by_kind"].values()) == offloaded["peak_bytes"]
    assert offloaded["peak_by_kind"]["inputs"] == pytest.approx(4 * 64 * 8, abs=8)
    split = report("--batch=4", "--ranks=2", "--microbatches=4")
    assert split["peak_by_kind"]["activations"] < usual["peak_by_kind"]["activations"] / 3
    assert split["sent_bytes"] == pytest.approx(4 * usual["sent_bytes"], rel=0.01)


@pytest.mark.slow
def test_host_memory_lets_a_step_fit_in_less(report):
    words = "--length=16384", "--memory=1"
    least = report(*words, status=1)["plan"]["budget"]["needs"]
    found = report(words[0], f"--memory={least - 1}", "--host-memory=1GB")
    assert found["fits"] and 0 < found["plan"]["budget"]["host_bytes"] <= 1e9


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
        (["--ranks=6", "--replicas=4"], "a multiple of the product"),
        (["--model=any", "--ranks=6", "--tensor-parallel=4"], "a multiple of the product"),
        (["--expert-parallel=2"], "Name one with --model"),
        (["--lora"], "Name one with --model"),
        (["--host-memory=1GB"], "only used to fit in --memory"),
        (["--microbatches=2"], "Pass --batch 2 or more"),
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


@pytest.mark.parametrize(
    "word", ["--memory=lots", "--ranks=0", "--keep-bytes=-1", "--host-memory=-1"]
)
def test_a_malformed_number_is_a_usage_error(capsys, word):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", word])
    assert "is not a" in capsys.readouterr().err


@pytest.mark.slow
def test_the_hardware_is_an_h100_unless_another_is_named(capsys, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8}
    (config := tmp_path / "config.json").write_text(json.dumps(LLAMA | sizes))

    def report(*words):
        assert main(["plan", "--json", f"--model={config}", "--length=16384", *words]) == 0
        return json.loads(capsys.readouterr().out)

    h100, h200, a100 = report(), report("--hardware=h200"), report("--hardware=a100")
    assert h100["peak_bytes"] < 16384**2 * 8  # Less than the attention scores alone would take.
    assert h100["hardware"] == "h100"
    scalars = [c for c in h100["plan"]["collectives"] if c["kind"] == "all_reduce"]
    assert len(scalars) == 3  # The loss, and for clipping the largest element and the norm.
    assert h200["estimate"]["seconds"] < h100["estimate"]["seconds"] < a100["estimate"]["seconds"]
    slow = report("--hardware=h100", "--bandwidth=1GB")["estimate"]
    assert slow["bandwidth"] == 1e9 and slow["waiting"] > 10 * h100["estimate"]["waiting"]


def test_a_ring_is_slower_between_hosts_and_its_latency_grows_with_its_ranks():
    def simple(names, **axes):
        return Cluster(GPUS["h100"], tuple(axes.items())).rings(names)[-1]

    rings = {ranks: simple(["shard"], shard=ranks) for ranks in (2, 4, 8, 16, 32, 64)}
    latency, rate = ({ranks: ring[i] for ranks, ring in rings.items()} for i in (0, 1))
    # A ring has a hop for each rank after the first, and one between hosts takes longer.
    hop = (latency[4] - latency[2]) / 2
    assert hop > 0 and latency[8] == pytest.approx(latency[4] + 4 * hop)
    host = latency[16] - latency[8]
    assert host > 8 * hop and latency[64] == pytest.approx(latency[32] + 4 * host)
    assert rate[2] == rate[8] > rate[16] == rate[64]
    assert rate[8] < GPUS["h100"].nvlink_bytes and rate[16] < 8 * GPUS["h100"].network_bytes
    assert simple(["shard"], replicate=128, shard=8) == simple(["shard"], shard=8)
    assert simple(["replicate"], replicate=128, shard=8)[1] < 50e9  # One adapter on each host.
