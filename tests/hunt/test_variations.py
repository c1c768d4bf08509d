"""The variations that follow from real config classes."""

from types import SimpleNamespace

import pytest
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from difftest.checkpoint.files import read_config
from difftest.checkpoint.tiny import build
from difftest.hunt.ledger import Architecture
from difftest.hunt.search import Search, with_fewer_keys
from difftest.reference.hunt import jobs
from difftest.reference.test_image import draw_test_image
from difftest.trace.hunt import Variation


@pytest.fixture
def varied(made, tmp_path):
    def by_name(model_type):
        found = jobs.variations(str(made(model_type)), 0, str(draw_test_image(tmp_path / "image.png")))
        assert len({variation["name"] for variation in found}) == len(found)
        return {variation["name"]: variation["config"] for variation in found}

    return by_name


@pytest.mark.parametrize(
    ("model_type", "configs"),
    [
        ("gpt2", [{"scale_attn_weights": False}, {"activation_function": "silu"}, {"tie_word_embeddings": False}]),
        ("llama", [{"mlp_bias": True}, {"head_dim": 128}, {"num_key_value_heads": 1}, {"rms_norm_eps": 0.01}]),
        ("deepseek_v3", [{"rope_interleave": False}, {"scoring_func": None}, {"q_lora_rank": None}, {"n_group": 4}]),
        ("mamba2", [{"time_step_limit": [0.0, 0.05]}]),
        ("olmoe", [{"clip_qkv": 0.5}]),
        ("pixtral", [{"vision_config": {"hidden_act": "gelu"}}, {"text_config": {"sliding_window": 8}}]),
    ],
)
def test_each_kind_of_key_is_varied(varied, model_type, configs):
    found = list(varied(model_type).values())
    assert [config for config in configs if config not in found] == []
    assert not any("use_cache" in config or "attention_dropout" in config for config in found)


def test_a_window_comes_with_the_keys_that_switch_it_on(varied):
    assert varied("qwen3")["sliding_window=8 in some layers"] == {
        "sliding_window": 8,
        "use_sliding_window": True,
        "layer_types": ["full_attention", "sliding_attention"],
        "max_window_layers": 1,
    }


def test_rotary_scaling_is_given_to_each_kind_of_layer(varied):
    tables = varied("gemma3_text")["rope scaling/yarn"]["rope_parameters"]
    assert {kind: table["rope_type"] for kind, table in tables.items()} == dict.fromkeys(
        ("full_attention", "sliding_attention"), "yarn"
    )


def test_every_type_of_rotary_scaling_in_transformers_is_tried(varied):
    tried = {
        config["rope_parameters"]["rope_type"] for config in varied("llama").values() if "rope_parameters" in config
    }
    assert tried == {"default", *ROPE_INIT_FUNCTIONS}


def test_layers_keep_their_order_if_a_published_key_counts_them(varied):
    assert not any("layer_types" in config for config in varied("qwen3_next").values())
    assert {"layer_types": ["full_attention", "conv"]} in varied("lfm2").values()


def test_a_config_that_transformers_rejects_gives_a_reason(tmp_path):
    assert "cannot build a tiny llama" in jobs.sample("llama", {"hidden_act": "none"}, str(tmp_path), 0, "")["failure"]


def test_a_published_key_follows_the_config_unless_it_is_given(tmp_path):
    for name, config in {
        "derived": {"head_dim": 32},
        "given": {"rotary_dim": 8},
        "absent": {"rotary_dim": None},
    }.items():
        build("minimax_m2", config, tmp_path / name)
    saved = [read_config(tmp_path / name).get("rotary_dim", "none") for name in ("derived", "given", "absent")]
    assert saved == [32, 8, "none"]


def test_keys_are_dropped_one_at_a_time_and_never_all():
    assert list(with_fewer_keys({"a": 1})) == []
    assert list(with_fewer_keys({"text_config": {"a": 1, "b": 2}, "c": 3})) == [
        {"text_config": {"b": 2}, "c": 3},
        {"text_config": {"a": 1}, "c": 3},
        {"c": 3},
        {"text_config": {"a": 1, "b": 2}},
    ]


@pytest.mark.parametrize("prefix", ["", "text_config."])
def test_a_special_case_is_left_out_after_a_hit_of_the_general_one(prefix):
    tried = {"loud": [f"{prefix}rope scaling/longrope"]}
    row = Architecture(type="llava", engine="vllm", verdict="match", tried=tried)
    special = Variation(name=f"{prefix}rope scaling/longrope/factor", cause="rope scaling/longrope/factor")
    Search(SimpleNamespace(row=row), [special]).try_out(special)
    assert row.tried == {"loud": [f"{prefix}rope scaling/longrope"]}
