"""Faults planted in the real engines, narrowed down, confirmed and shrunk."""

import json
import re
import textwrap
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import yaml

from difftest.bisect import repro
from difftest.bisect.journal import Journal
from difftest.bisect.search import Search
from difftest.case import load_case
from difftest.cli.app import app
from difftest.judge.saved import Saver
from difftest.report.json_file import from_json
from tests.support.planted import setup as planted_setup

SHORT = {"inputs": [{"token_ids": list(range(5, 29)), "completion_ids": [7, 8]}], "paths": []}

PLANTING = """
def corrupt(module, change, columns=slice(None)):
    def hook(module, args, output):
        tensor = output[0] if isinstance(output, tuple) else output
        tensor[..., columns] = change(tensor[..., columns])
    module.register_forward_hook(hook)

def scaled(tensor):
    return tensor * 1.5

def shifted(tensor):
    return tensor + 0.25

def reversed_(tensor):
    return tensor.flip(-1)

def apply(model):
    layers = model.model.layers
    attention = [layer.self_attn for layer in layers]
"""


def planted(body):
    return PLANTING + textwrap.indent(textwrap.dedent(body), "    ")


@pytest.fixture
def search(runner, tmp_path):
    def begin(path, show=lambda probe: None):
        case, journal = load_case(path), Journal(tmp_path, lambda value: value, show)
        return Search(runner, case, case.dtypes[0], journal), case.engines, journal

    return begin


@pytest.fixture
def narrow(search, write_case):
    def over_layers(model, engine, **keys):
        searcher, (setup,), _ = search(write_case(model, engine, **(SHORT | keys)))
        return searcher.over_layers(setup)

    return over_layers


def places(answer):
    return [(fault.location.removeprefix("model.layers."), fault.part) for fault in answer.details.faults]


def test_every_part_of_attention_and_mlp_is_named_in_order_and_confirmed(narrow, engine):
    patch = planted("""
        import copy
        head, half = attention[0].head_dim, layers[0].mlp.down_proj.weight.shape[1]
        queries = attention[0].o_proj.weight.shape[1]
        keys = (len(attention[0].qkv_proj.weight) - queries) // 2
        corrupt(attention[0].qkv_proj, shifted, slice(0, queries))
        corrupt(attention[0].qkv_proj, reversed_, slice(queries + keys, None))
        corrupt(layers[0].mlp.gate_up_proj, scaled, slice(0, half))
        corrupt(attention[1].qkv_proj, shifted, slice(queries, queries + keys))
        corrupt(attention[1].o_proj, scaled)
        corrupt(layers[1].mlp.gate_up_proj, scaled, slice(half, None))
        corrupt(attention[2].q_norm, scaled)
        corrupt(attention[2].k_norm, scaled)
        corrupt(attention[2].attn, torch.zeros_like, slice(head, 2 * head))
        corrupt(layers[2].mlp.act_fn, scaled)
        attention[3].rotary_emb = copy.deepcopy(attention[3].rotary_emb)
        attention[3].rotary_emb.register_forward_pre_hook(lambda module, args: (args[0] * 2, *args[1:]))
        corrupt(layers[3].mlp.down_proj, shifted, slice(3, 5))
    """)
    answer = narrow("qwen3", engine, config={"num_hidden_layers": 4}, patch=patch)
    assert places(answer) == [
        ("0.self_attn.q_proj", "q_proj"),
        ("0.self_attn.v_proj", "v_proj"),
        ("0.mlp.gate_proj", "gate_proj"),
        ("1.self_attn.k_proj", "k_proj"),
        ("1.self_attn.o_proj", "o_proj"),
        ("1.mlp.up_proj", "up_proj"),
        ("2.self_attn.q_norm", "q_norm"),
        ("2.self_attn.k_norm", "k_norm"),
        ("2.self_attn", "attention core"),
        ("2.mlp.act_fn", "activation"),
        ("3.self_attn", "rotary"),
        ("3.mlp.down_proj", "down_proj"),
    ]
    assert [fault.confirmed for fault in answer.details.faults] == [True] * 12
    evidence = {fault.part: " ".join(fault.evidence) for fault in answer.details.faults}
    assert "constant offset of 0.25" in evidence["q_proj"]
    assert "permutation" in evidence["v_proj"]
    assert "1.5 times" in evidence["gate_proj"]
    assert "head 1 of" in evidence["attention core"] and "zeros" in evidence["attention core"]
    assert "channels 3-4 of" in evidence["down_proj"]
    assert answer.result.engines[0].first_divergence.location == "model.layers.0.self_attn.q_proj"


def test_a_norm_that_is_swapped_or_left_out_is_named_and_not_the_rotary(narrow):
    patch = planted("""
        def rewire(module, query_norm, key_norm, stretch=1):
            def forward(positions, hidden_states):
                q, k, v = module.qkv_proj(hidden_states)[0].split([module.q_size, module.kv_size, module.kv_size], -1)
                q, k = query_norm(q.view(len(q), -1, module.head_dim)), key_norm(k.view(len(k), -1, module.head_dim))
                q, k = module.rotary_emb(positions * stretch, q.flatten(1), k.flatten(1))
                return module.o_proj(module.attn(q, k, v))[0]

            module.forward = forward

        rewire(attention[0], attention[0].q_norm, attention[0].q_norm)
        rewire(attention[1], torch.clone, torch.clone)
        # As in a fused kernel, the norms are applied, and their modules are not called.
        rewire(attention[2], attention[2].q_norm.forward_native, attention[2].k_norm.forward_native, stretch=2)
    """)
    answer = narrow("qwen3", "vllm", config={"num_hidden_layers": 3}, patch=patch, effort="quick")
    assert places(answer) == [
        ("0.self_attn.k_norm", "k_norm"),
        ("1.self_attn.q_norm", "q_norm"),
        ("1.self_attn.k_norm", "k_norm"),
        ("2.self_attn", "rotary"),
    ]
    assert all(fault.confirmed for fault in answer.details.faults)


def test_modules_that_a_block_leaves_out_are_named_and_a_fused_one_is_not(run, narrow):
    patch = planted("""
        import functools, types

        def calling(layer, **others):
            view = types.SimpleNamespace(**dict(layer.named_children()) | others)
            layer.forward = functools.partial(type(layer).forward, view)

        # As in a fused kernel, these apply the norm without calling its module.
        fused = layers[1].post_attention_layernorm.forward_native
        last = layers[2].post_feedforward_layernorm.forward_native
        calling(layers[0], post_attention_layernorm=torch.clone, post_feedforward_layernorm=torch.clone)
        calling(layers[1], post_attention_layernorm=fused, post_feedforward_layernorm=torch.clone)
        calling(layers[2], post_feedforward_layernorm=lambda values: last(values) * 1.5)
    """)
    keys = {"config": {"num_hidden_layers": 3}, "patch": patch, "effort": "quick", **SHORT}
    for result in (run("gemma2", "sglang", **keys), narrow("gemma2", "sglang", **keys).result.engines[0]):
        causes = [(f.code, f.location.removeprefix("model.layers.")) for f in result.findings if not f.consequence]
        assert causes == [
            ("unused-module", "0.post_attention_layernorm"),
            ("unused-module", "0.post_feedforward_layernorm"),
            ("unused-module", "1.post_feedforward_layernorm"),
            ("block-output", "2"),
        ]


def test_a_router_and_one_expert_are_told_apart(narrow, engine):
    patch = planted("""
        mixtures = [getattr(layer, "mlp", None) or layer.block_sparse_moe for layer in layers]
        corrupt(mixtures[0].gate, reversed_)
        next(value for name, value in mixtures[1].named_parameters() if "w2" in name)[2] *= 1.5
    """)
    answer = narrow("mixtral", engine, config={"num_hidden_layers": 2}, patch=patch)
    assert places(answer) == [("0.mlp.gate", "router"), ("1.mlp.experts.2", "expert 2")]
    assert all(fault.confirmed for fault in answer.details.faults)


def test_a_fault_with_no_possible_intervention_leaves_the_others_unconfirmed(narrow):
    patch = planted("""
        corrupt(layers[1].mlp.down_proj, scaled)
        corrupt(model.logits_processor, scaled)
    """)
    answer = narrow("llama", "vllm", config={"num_hidden_layers": 2}, patch=patch)
    assert places(answer) == [("1.mlp.down_proj", "down_proj"), ("lm_head", "lm_head")]
    assert [fault.proof.partition(":")[0] for fault in answer.details.faults] == ["Not confirmed"] * 2


def test_an_interrupted_search_resumes_and_does_not_blame_rounding(search, write_case):
    patch = planted("corrupt(attention[1].o_proj, scaled)")
    path = write_case("qwen3", "sglang", config={"num_hidden_layers": 2}, patch=patch, dtype="bfloat16", **SHORT)

    def interrupt(probe):
        if probe.asked.startswith("Inside"):
            raise KeyboardInterrupt

    searcher, (setup,), _ = search(path, interrupt)
    with pytest.raises(KeyboardInterrupt):
        searcher.over_layers(setup)
    searcher, (setup,), journal = search(path)
    answer = searcher.over_layers(setup)
    assert [probe.resumed for probe in journal.probes[:3]] == [True, True, False]
    assert places(answer) == [("1.self_attn.o_proj", "o_proj")]
    assert answer.details.faults[0].confirmed
    assert len(answer.details.shrunk.token_ids) == 1


def test_the_one_argument_of_six_that_matters_is_found(search, tmp_path):
    harmless = {"random_seed": 7, "schedule_policy": "lpm", "stream_interval": 2, "watchdog_timeout": 777}
    bad = {**harmless, "attention_backend": "triton", "decode_log_interval": 11}
    content = {
        "model": {"tiny": "gemma3_text", "config": {"num_hidden_layers": 2, "sliding_window": 8}},
        "dtype": "float32",
        "engines": {"good": {"engine": "sglang"}, "bad": {"engine": "sglang", "args": bad}},
        "inputs": [{"token_ids": list(range(5, 15)), "completion_ids": [7]}],
        "paths": [],
    }
    (tmp_path / "case.yaml").write_text(yaml.safe_dump(content), encoding="utf-8")
    searcher, setups, _ = search(tmp_path / "case.yaml")
    answer = searcher.over_arguments(*sorted(setups, key=lambda setup: setup.name == "bad"))
    assert len(answer.details.arguments.differences) == 6
    assert answer.details.arguments.cause == ['args.attention_backend = "triton"']
    fault = answer.details.faults[0]
    assert (fault.part, fault.phase, fault.confirmed) == ("attention core", "decode", True)
    assert answer.repro["engines"]["bad"]["args"] == {"attention_backend": "triton"}


def test_a_fault_in_every_layer_takes_three_starts_when_the_gpu_is_shared(narrow, monkeypatch):
    monkeypatch.setattr("difftest.bisect.engine.devices", SimpleNamespace(gpu_count=lambda env: 1))
    patch = planted("for layer in layers: corrupt(layer.mlp.down_proj, scaled)")
    details = narrow("llama", "vllm", config={"num_hidden_layers": 7}, patch=patch).details
    assert [(f.layer, f.part, f.inferred, f.confirmed) for f in details.faults] == [
        (layer, "down_proj", layer > 2, True) for layer in range(7)
    ]
    assert (details.starts, len(details.shrunk.token_ids)) == (3, 1)


@pytest.fixture
def command(runner, monkeypatch):
    """Run the command in this process, with the session's runner, which has already imported the engines."""
    monkeypatch.setattr("difftest.bisect.command.Runner", lambda *args, **kwargs: nullcontext(runner))

    def invoke(target, out, **asked):
        flags = [
            word for name, value in asked.items() for word in (f"--{name.replace('_', '-')}", value) if word is not True
        ]
        code = app(["bisect", str(target), "--out", str(out), *map(str, flags)], standalone_mode=False)
        return code, json.loads((out / "report.json").read_text(encoding="utf-8"))

    return invoke


def test_the_command_shrinks_an_ignored_window_to_one_token_past_it(command, write_case, tmp_path, capsys):
    path = write_case("mistral", "sglang", config={"num_hidden_layers": 2, "sliding_window": 8}, **SHORT)
    out = tmp_path / "out"
    code, report = command(path, out, engine="sglang")
    assert code == 1
    assert report["cases"][0]["engines"][0]["first_divergence"]["location"] == "model.layers.0.self_attn"
    first = report["bisect"]["faults"][0]
    assert (first["layer"], first["part"], first["position"], first["confirmed"]) == (0, "attention core", 8, True)
    assert report["bisect"]["reproduced"] is True
    (given,) = load_case(out / repro.FILE_NAME).inputs
    assert (len(given.token_ids), given.completion_ids) == (9, None)
    # Only this test pays for a cold start of the engine: a case with a patch gets no stand-alone script.
    issue, script = ((out / name).read_text(encoding="utf-8") for name in ("issue.md", "repro_standalone.py"))
    assert issue.count("The fault is in model.layers.0.self_attn: attention core.") == 1
    assert (script in issue, "difftest" in script, "\ntorch: " in issue) == (True, False, True)
    assert re.search(r"transformers\n +8  prefill .*DIVERGED: 4 of 12 positions differ", issue, re.DOTALL)
    assert "Block boundaries: a difference at layers 0-1" in capsys.readouterr().err


def test_a_match_requires_a_full_trace(command, write_case, tmp_path):
    (tmp_path / "out/repro_model").mkdir(parents=True)  # left by an earlier search
    code, report = command(write_case("llama", "vllm", config={"num_hidden_layers": 2}, **SHORT), tmp_path / "out")
    (result,) = report["cases"][0]["engines"]
    assert (code, result["verdict"], report["bisect"]["faults"]) == (0, "match", [])
    assert result["coverage"]["cache"] > 0
    left = {path.name for path in (tmp_path / "out").iterdir()}
    assert not {"repro.yaml", "repro_model", "issue.md", "bisect-probes"} & left


def test_a_commit_is_tested_for_git_and_its_capture_is_narrowed_offline(
    command, runner, write_case, tmp_path, monkeypatch
):
    patch = planted("corrupt(layers[1].mlp, scaled)")
    path = write_case("llama", "vllm", config={"num_hidden_layers": 2}, patch=patch, **SHORT)
    saver = Saver(tmp_path / "capture", lambda value: value)
    monkeypatch.setattr(runner, "on_evidence", saver.see)
    code, report = command(path, tmp_path / "commit", git_bisect=True)
    assert code == 1
    saver.add(from_json(report["cases"][0]), [])
    saver.finish()

    code, report = command(tmp_path / "capture", tmp_path / "offline")
    assert code == 1
    assert [(f["location"], f["confirmed"]) for f in report["bisect"]["faults"]] == [("model.layers.1.mlp", False)]
    assert report["bisect"]["shrunk"]["token_ids"] == [5]


def test_a_fault_that_only_a_wide_batch_shows_is_narrowed_down(narrow):
    patch = planted("""
        def last_rows(tensor):
            return torch.cat([tensor[:32], tensor[32:] * 1.5]) if 32 < len(tensor) <= 40 else tensor
        corrupt(layers[1].mlp.down_proj, last_rows)
    """)
    answer = narrow("qwen3", "sglang", patch=patch, effort="standard", paths=["batch"])
    assert places(answer) == [("1.mlp.down_proj", "down_proj")]
    assert answer.details.faults[0].input.startswith("wide-")


def test_a_fault_in_the_sampler_is_not_blamed_on_a_layer(narrow):
    inputs = [{"token_ids": [5, 6], "sampling": {"temperature": 0, "max_tokens": 2}}]
    keys = {"inputs": inputs, "effort": "quick", "config": {"num_hidden_layers": 1}}
    answer = narrow("qwen3", "vllm", setup=planted_setup("vllm", "output:vllm_worst_token"), **keys)

    assert [(found.stage, found.code) for found in answer.result.engines[0].findings] == [("output", "chosen-token")]
    assert answer.details.faults == []
    assert answer.repro["inputs"][0]["sampling"] == {"temperature": 0, "max_tokens": 2}
