"""difftest's arguments, resolved by each engine's CUDA platform code for Hopper and Blackwell. No kernel runs."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from difftest.case import Setup, load_case, load_targets
from difftest.engines.vllm.forwards import OTHER_FORWARDS
from tests.conftest import ENGINES
from tests.support.card.client import CARDS, launches_of, resolve

pytestmark = pytest.mark.xdist_group("stand-in-card")

QUICK = {"effort": "quick"}
BOTH = {"engines": list(ENGINES), **QUICK}
FP8_CACHE = {"args": {"kv_cache_dtype": "fp8_e4m3"}}
MORE = {
    "large-pages": {"model": {"tiny": "deepseek_v4"}, "engines": ["sglang"], **QUICK},
    "qwen3-vl": {"model": {"tiny": "qwen3_vl"}, "engines": ["sglang"], **QUICK},
    "qwen3.5": {"model": {"tiny": "qwen3_5_text"}, "engines": ["vllm"], **QUICK},
    "lora": {"model": {"tiny": "qwen3"}, "lora": "tiny", **BOTH},
    "ngram": {"model": {"tiny": "qwen3"}, "speculative": "ngram", **BOTH},
    "draft": {"model": {"tiny": "qwen3"}, "speculative": "draft", **BOTH},
    "ranks": {"model": {"tiny": "qwen3_moe"}, "tensor_parallel": 2, "pipeline_parallel": 2, **BOTH},
    "fp8-cache": {"model": {"tiny": "qwen3"}, "engines": dict.fromkeys(ENGINES, FP8_CACHE), **QUICK},
}
"""Models that an engine treats differently on a GPU, and features, that no case in cases/ has."""


@pytest.fixture(scope="module")
def launches(runner, tmp_path_factory):
    """Engine -> name -> launch. A name is ``CASE SETUP DTYPE``, and then ``served`` for that run."""
    cases, found = load_targets([Path(__file__).parents[2] / "cases"]), {engine: {} for engine in ENGINES}
    for name, content in MORE.items():
        (path := tmp_path_factory.mktemp("case") / f"{name}.yaml").write_text(yaml.safe_dump(content))
        cases.append(load_case(path))
    for case in cases:
        for setup, launch in launches_of(runner.resources, case):
            name = f"{Path(case.name).name} {setup.name} {launch.dtype}"
            assert name not in found[setup.engine]
            found[setup.engine] |= {name: launch, f"{name} served": replace(launch, served=True)}
    vllm, sglang = found["vllm"], found["sglang"]
    # SGLang reads a key of DeepSeek's own config that transformers does not save.
    path = Path(sglang["large-pages sglang bfloat16"].model, "config.json")
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"compress_ratios": [128] * config["num_hidden_layers"]}))
    vllm["latent float32"] = replace(vllm["deepseek-v3 vllm bfloat16"], dtype="float32")
    vllm["patched"] = replace(vllm["qwen3 vllm bfloat16 served"], patch="patch.py:apply")
    sglang["triton float32"] = replace(sglang["llama sglang float32"], args={"attention_backend": "triton"})
    sglang["own watchdog"] = replace(sglang["llama sglang float16"], args={"watchdog_timeout": 5})
    return found


@pytest.fixture(scope="module")
def resolved(runner, launches, tmp_path_factory):
    """Engine -> card -> name -> the outcome."""
    pythons = {engine: runner.resources.python(Setup(name=engine, engine=engine)) for engine in ENGINES}
    return {name: resolve(pythons[name], name, launches[name], tmp_path_factory.mktemp(name)) for name in ENGINES}


@pytest.fixture(params=CARDS)
def card(request):
    return request.param


def test_every_case_resolves_or_is_skipped_with_a_reason(launches, resolved, engine, card):
    outcomes = resolved[engine][card]
    crashes = {name: outcome["crash"] for name, outcome in outcomes.items() if "crash" in outcome}
    assert {name: crash["exception"] for name, crash in crashes.items() if crash["cause"] != "refused-dtype"} == {}
    for name, crash in crashes.items():
        assert launches[engine][name].dtype == "float32"
        assert "Set dtype to bfloat16" in crash["exception"]
    for name in outcomes.keys() - crashes.keys():
        launch, settings = launches[engine][name], outcomes[name]["settings"]
        assert (name, settings["dtype"]) == (name, launch.dtype)
        assert launch.served or not settings["graphs"], name
    assert outcomes[f"llama {engine} bfloat16 served"]["settings"]["graphs"]


BACKENDS = {
    ("vllm", "hopper"): {"llama": (["FLASH_ATTN"], 64), "deepseek-v3": (["FLASH_ATTN_MLA"], 64)},
    ("vllm", "blackwell"): {"llama": (["FLASHINFER"], 64), "deepseek-v3": (["FLASHINFER_MLA"], 64)},
    ("sglang", "hopper"): {"llama": (["fa3"], 1), "deepseek-v3": (["fa3"], 1)},
    ("sglang", "blackwell"): {"llama": (["trtllm_mha"], 64), "deepseek-v3": (["trtllm_mla"], 64)},
}


def test_the_engine_chooses_its_usual_backend_and_page_size(resolved, engine, card):
    for case, expected in BACKENDS[engine, card].items():
        settings = resolved[engine][card][f"{case} {engine} bfloat16"]["settings"]
        assert (settings["backends"], settings["page_size"]) == expected


def test_float32_is_skipped_only_where_no_backend_takes_it(launches, resolved, card):
    vllm, sglang = resolved["vllm"][card], resolved["sglang"][card]
    assert vllm["llama vllm float32"]["settings"]["backends"] == ["TRITON_ATTN"]
    assert BACKENDS["vllm", card]["deepseek-v3"][0][0] in vllm["latent float32"]["crash"]["exception"]
    assert BACKENDS["sglang", card]["llama"][0][0] in sglang["llama sglang float32"]["crash"]["exception"]
    assert sglang["triton float32"]["settings"]["env"]["SGLANG_MAMBA_CONV_DTYPE"] == "float32"
    assert "cohere-gelu sglang bfloat16" in launches["sglang"], "a case without a dtype"


def test_a_served_vllm_gets_a_batch_that_its_cache_holds(launches, resolved, card):
    name = "qwen3-next vllm bfloat16 served"
    outcome, batch = resolved["vllm"][card][name], launches["vllm"][name].max_batch
    assert outcome["settings"]["max_num_seqs"] == batch
    assert [note.partition(". ")[0] for note in outcome["notes"]] == [
        f"difftest set max_num_seqs={batch} for the served run"
    ]


def test_only_a_patched_vllm_goes_without_the_compile_cache(resolved, card):
    patched, plain = (resolved["vllm"][card][name] for name in ("patched", "qwen3 vllm bfloat16 served"))
    assert patched["settings"]["env"]["VLLM_DISABLE_COMPILE_CACHE"] == "1"
    assert "VLLM_DISABLE_COMPILE_CACHE=1" in patched["notes"][-1]
    assert "VLLM_DISABLE_COMPILE_CACHE" not in plain["settings"]["env"]


def test_vllms_ranks_have_time_to_compile(resolved, card):
    outcome = resolved["vllm"][card]["ranks vllm bfloat16"]
    assert int(outcome["settings"]["env"]["VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"]) > 24 * 3600
    assert "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS" in outcome["notes"][0]


def test_sglang_has_time_to_compile_unless_the_case_limits_it(resolved, card):
    ours, theirs = (resolved["sglang"][card][name] for name in ("llama sglang float16", "own watchdog"))
    assert ours["settings"]["watchdog_timeout"] > 24 * 3600
    assert ours["settings"]["env"]["SGLANG_JIT_DEEPGEMM_PRECOMPILE"] == "0"
    assert "watchdog_timeout" in ours["notes"][0]
    assert theirs["settings"]["watchdog_timeout"] == 5
    assert theirs["notes"][0].startswith("difftest set SGLANG_JIT_DEEPGEMM_PRECOMPILE=0.")


def test_sglangs_chunk_and_cache_fit_a_large_page(launches, resolved, card):
    name = "large-pages sglang bfloat16"
    outcome, launch = resolved["sglang"][card][name], launches["sglang"][name]
    settings = outcome["settings"]
    assert (launch.chunk, settings["page_size"], settings["chunked_prefill_size"]) == (64, 256, 256)
    assert settings["max_total_tokens"] * settings["swa_full_tokens_ratio"] >= 256 * launch.max_batch
    assert any("chunked_prefill_size=256" in note for note in outcome["notes"])


def test_sglangs_pixel_values_stay_readable(resolved):
    outcomes = resolved["sglang"]["hopper"]
    main, served = (outcomes[f"qwen3-vl sglang bfloat16{run}"] for run in ("", " served"))
    assert (main["settings"]["mm_feature_transport"], main["settings"]["decodes_jpeg_on_gpu"]) == ("cpu", False)
    assert [gap["stage"] for gap in main["gaps"]] == ["processor", "processor"]
    assert (served["settings"]["mm_feature_transport"], served["gaps"]) == ("cuda_ipc", [])


def test_the_methods_that_qwen3_5_calls_on_a_gpu_are_recorded(resolved, card):
    settings = resolved["vllm"][card]["qwen3.5 vllm bfloat16"]["settings"]
    assert settings["model_file"] == "vllm.models.qwen3_5.nvidia.model"
    for module, method in {"linear_attn": "forward_cuda", "input_layernorm": "forward_fused"}.items():
        assert method in OTHER_FORWARDS.keys() & settings["methods"][f"model.layers.0.{module}"]
