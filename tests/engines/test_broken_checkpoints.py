"""Checkpoints that would not load, or not run, and what difftest says about each."""

import json
import re
import shutil

import pytest
from safetensors.torch import load_file, save_file

from difftest.checkpoint.tiny import shrink
from tests.support import quantise
from tests.support.editing import shard

SHORT = {"inputs": [{"name": "ids", "token_ids": list(range(20, 32))}], "decode_steps": 2, "paths": []}


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(edit(tensors), folder / "model.safetensors", {"format": "pt"})


def test_a_lost_head_dim_is_the_cause_and_the_printed_fix_works(run, engine, made):
    folder = made(
        "pixtral", text_config={"hidden_size": 320, "num_attention_heads": 4, "head_dim": 64, "sliding_window": None}
    )
    edit_json(folder / "config.json", lambda config: config["text_config"].pop("head_dim"))
    result = run(folder, engine, **SHORT)
    first, crash = result.first_divergence, result.findings[-1]
    assert (result.verdict, first.stage, first.file, first.key) == (
        "crashed",
        "checkpoint",
        "config.json",
        "text_config.head_dim",
    )
    assert "64" in first.message
    assert "80" in first.message
    assert (crash.stage, crash.consequence, crash.at_fault) == ("load", True, "checkpoint")
    assert "self_attn" in crash.location

    key, value, section = re.search(r"add `(\w+): (\d+)` under `(\w+)`", first.message).groups()
    edit_json(folder / "config.json", lambda config: config[section].update({key: int(value)}))
    assert run(folder, engine, **SHORT).verdict == "match"


def as_text_names(tensors):
    return {name.replace("model.language_model.", "model."): t for name, t in tensors.items() if "visual" not in name}


def test_four_faults_of_one_upload_are_all_named_in_one_run(run, engine, made):
    def as_codes(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            weight = tensors.pop(name)
            tensors[name.replace(".weight", ".codes")] = (weight * 100).char()
            tensors[name.replace(".weight", ".norms")] = weight.norm(dim=1)
        return tensors

    folder = made("qwen3_5")
    edit_tensors(folder, lambda tensors: as_codes(as_text_names(tensors)))
    edit_json(folder / "config.json", lambda config: config.update(quantization_config={"quant_method": "polar"}))
    edit_json(folder / "tokenizer_config.json", lambda config: config.update(tokenizer_class="AbsentTokenizer"))
    result = run(folder, engine, dtype="float16", modalities=["text"], **SHORT)
    in_files = [finding for finding in result.findings if finding.stage == "checkpoint"]
    said = "\n".join(finding.message for finding in in_files)
    assert result.verdict == "crashed"
    assert len(in_files) <= 5
    assert all(fact in said for fact in ("polar", "AbsentTokenizer", "model.language_model.", "codes", "norms"))
    assert (result.findings[-1].stage, "polar" in result.findings[-1].message) == ("load", True)


def test_the_printed_rename_fixes_text_only_names(run, engine, made):
    folder = made("qwen3_5")
    edit_tensors(folder, as_text_names)
    keys = {"dtype": "float16", "modalities": ["text"], **SHORT, "inputs": [{"token_ids": [20, 21, 22]}]}
    first = run(folder, engine, **keys).first_divergence
    assert (first.stage, first.at_fault) == ("checkpoint", "checkpoint")

    old, new = re.search(r"[Rr]ename `(.*?)\*?` to `(.*?)\*?`", first.message).groups()
    edit_tensors(folder, lambda tensors: {re.sub(f"^{re.escape(old)}", new, name): t for name, t in tensors.items()})
    assert run(folder, engine, **keys).verdict == "match"


def test_a_multimodal_model_without_processor_files(run, engine, made):
    folder = made("llava")
    for file in folder.glob("*processor_config.json"):
        file.unlink()
    result = run(folder, engine, **SHORT)
    assert (result.verdict, result.first_divergence.stage) == ("crashed", "checkpoint")
    assert "processor" in result.first_divergence.message
    assert (result.findings[-1].stage, result.findings[-1].consequence) == ("load", True)


def test_a_state_pool_narrower_than_its_layer_is_named_though_the_engine_crashes(run):
    patch = """
    def apply(model):
        import dataclasses

        from sglang.srt.mem_cache import memory_pool

        original = memory_pool.MambaPool.__init__

        def narrow(self, *args, cache_params, **kwargs):
            heads, _, keys = cache_params.shape.temporal
            shape = dataclasses.replace(cache_params.shape, temporal=(heads, 32, keys))
            original(self, *args, cache_params=dataclasses.replace(cache_params, shape=shape), **kwargs)

        memory_pool.MambaPool.__init__ = narrow
    """
    config = {
        "linear_value_head_dim": 64,
        "linear_key_head_dim": 32,
        "head_dim": 128,
        "linear_num_value_heads": 4,
        "linear_num_key_heads": 2,
    }
    result = run("qwen3_next", "sglang", config=config, patch=patch, **SHORT)
    first = result.first_divergence
    assert (first.stage, first.code, first.location, first.layer) == (
        "cache",
        "cache-shape",
        "model.layers.0.linear_attn",
        0,
    )
    assert all(
        fact in first.message for fact in ("[4, 64, 32]", "[4, 32, 32]", "linear_value_head_dim", "linear_key_head_dim")
    )
    assert (result.verdict, result.findings[-1].consequence) == ("crashed", True)


def test_a_missing_tensor_is_never_judged_against_random_weights(run, engine, made):
    folder, lost = made("qwen3"), "model.layers.1.self_attn.o_proj.weight"
    edit_tensors(folder, lambda tensors: {name: tensor for name, tensor in tensors.items() if name != lost})
    result = run(folder, engine, **SHORT)
    assert (result.verdict, result.first_divergence.stage, result.first_divergence.location) == (
        "diverged",
        "checkpoint",
        lost,
    )
    assert ("unwritten-parameter", lost) in [(finding.code, finding.location) for finding in result.findings]
    assert any("at random" in gap.reason for gap in result.gaps)


@pytest.mark.parametrize("scheme", [quantise.w4a16, quantise.fp8])
def test_a_quantised_checkpoint_is_judged_against_its_dequantised_weights(run, engine, made, tmp_path, scheme):
    folder = scheme(made("qwen3", dtype="bfloat16"), tmp_path / "quantised")
    result = run(folder, engine, dtype="bfloat16", **SHORT)
    assert (result.verdict, result.findings) == ("match", [])
    assert not [gap for gap in result.gaps if gap.stage in ("weights", "activations")]


def test_against_its_original_a_quantised_checkpoint_is_judged_by_tolerance(run, made, tmp_path):
    original = made("qwen3", dtype="bfloat16")
    folder = quantise.w4a16(original, tmp_path / "quantised")
    keys = {"dtype": "bfloat16", "reference": {"model": str(original)}, **SHORT}
    within = run(folder, "vllm", tolerance={"kl": 0.2}, **keys)
    assert within.verdict == "match"
    assert 1e-3 < within.measures["logits"]["engine"]["kl"] < 0.2
    ranked = [row["location"].rpartition(".")[2] for row in within.measures["logits"]["ranking"]]
    assert set(ranked[:4]) == {"self_attn", "mlp"}

    beyond = run(folder, "vllm", tolerance={"kl": 1e-3}, **keys)
    assert (beyond.verdict, beyond.first_divergence.code) == ("diverged", "tolerance")


def test_a_tiny_copy_keeps_the_divergence(run, made, tmp_path):
    kinds = ["full_attention"] * 4 + ["sliding_attention", "full_attention"]
    folder = made("qwen3", num_hidden_layers=6, layer_types=kinds, use_sliding_window=True, sliding_window=8)
    shrink(str(folder), tmp_path / "small")
    shutil.rmtree(folder)
    first = run(tmp_path / "small", "vllm", **SHORT).first_divergence
    assert (first.location, first.position) == ("model.layers.1.self_attn", 8)


def test_stale_shards_are_the_cause_and_the_files_of_each_side_are_named(run, engine, made):
    folder = made("qwen3")
    newer = {name: tensor * 2 for name, tensor in load_file(folder / "model.safetensors").items()}
    shard(folder, lambda name: 1)
    save_file(newer, folder / "model.safetensors", {"format": "pt"})
    result = run(folder, engine, effort="quick", **SHORT)
    causes = [finding for finding in result.findings if not finding.consequence]
    assert [(cause.stage, cause.code, cause.at_fault) for cause in causes] == [
        ("checkpoint", "competing-weights", "checkpoint")
    ]
    (seen,) = (finding for finding in result.findings if finding.stage == "weights")
    assert seen.message.startswith("The engine read model-00001.safetensors, and transformers model.safetensors.")
