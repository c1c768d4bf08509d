import pytest
import torch

from difftest.checkpoint.check import check
from tests.support.editing import apply_fix, assert_clean, drop, edited, only_finding, rename, tensors_of
from tests.support.quantise import w4a16

NARROW_HEADS = {"hidden_size": 320, "num_attention_heads": 4, "head_dim": 64}


@pytest.mark.parametrize("quantised", [False, True])
def test_a_lost_head_dim_is_named_with_both_values_and_its_place(make, tmp_path, quantised):
    folder = make("pixtral", text_config=NARROW_HEADS)
    if quantised:
        folder = w4a16(folder, tmp_path / "quantised")
    with edited(folder) as config:
        del config["text_config"]["head_dim"]
    finding = only_finding(folder)
    assert (finding.stage, finding.at_fault, finding.severity) == ("checkpoint", "checkpoint", "error")
    assert (finding.file, finding.key) == ("config.json", "text_config.head_dim")
    assert "The tensors imply head_dim 64 and the config implies 80" in finding.message
    assert "add `head_dim: 64` under `text_config`" in finding.message
    apply_fix(folder, finding.message)
    assert_clean(folder)


@pytest.mark.parametrize(
    ("model_type", "settings", "key", "wrong"),
    [
        ("llama", {}, "num_key_value_heads", 4),
        ("llama", {}, "vocab_size", 600),
        ("llama", {}, "num_hidden_layers", 1),
        ("llama", {}, "num_hidden_layers", 3),
        ("llama", {"attention_bias": True}, "attention_bias", False),
        ("qwen2", NARROW_HEADS, "head_dim", None),
        ("gpt2", {"n_inner": 96}, "n_inner", None),
        ("mixtral", {}, "num_local_experts", 4),
        ("mixtral", {}, "intermediate_size", 100),
        ("deepseek_v3", {}, "kv_lora_rank", 256),
        ("deepseek_v3", {}, "first_k_dense_replace", 1),
        ("llava", {}, "vision_config.image_size", 336),
    ],
)
def test_any_key_that_explains_the_tensors_is_found(make, model_type, settings, key, wrong):
    folder = make(model_type, **settings)
    *parents, name = key.split(".")
    with edited(folder) as config:
        section = config[parents[0]] if parents else config
        right = section.pop(name)
        section.update({} if wrong is None else {name: wrong})
    finding = only_finding(folder)
    assert finding.key == key
    assert f"`{name}: {str(right).lower()}`" in finding.message
    apply_fix(folder, finding.message)
    assert_clean(folder)


def test_two_wrong_keys_are_both_found(make):
    folder = make("llama")
    with edited(folder) as config:
        config.update(intermediate_size=100, num_key_value_heads=1)
    assert {finding.key for finding in check(str(folder)).findings} == {"intermediate_size", "num_key_value_heads"}


def test_four_faults_are_reported_in_one_run(make):
    folder = make("qwen3_5")
    drop(folder, "visual")
    rename(folder, r"^model\.language_model\.", "model.")
    with tensors_of(folder) as tensors:
        for name in [name for name in tensors if ".mlp." in name]:
            weight = tensors.pop(name)
            tensors[name.replace("weight", "codes")] = weight.to(torch.int8)
            tensors[name.replace("weight", "norms")] = weight.norm(dim=1)
    with edited(folder) as config:
        config["quantization_config"] = {"quant_method": "spherical"}
    with edited(folder, "tokenizer_config.json") as settings:
        settings["tokenizer_class"] = "FutureTokenizer"
    findings = check(str(folder), modalities=["text"]).findings
    assert [(finding.code, finding.severity) for finding in findings] == [
        ("renamed-tensors", "error"),
        ("unknown-weight-format", "error"),
        ("unknown-quant-method", "warning"),
        ("unknown-tokenizer-class", "warning"),
    ]
    assert "rename `model.` to `model.language_model.`" in findings[0].message
    assert "12 weights as `.codes` and `.norms`" in findings[1].message


@pytest.mark.parametrize(
    ("model_type", "pattern", "replacement"),
    [
        ("llama", "^", "_orig_mod."),
        ("llama", r"\.self_attn\.", ".attention."),
        ("llama", r"^model\.layers\.(\d+)\.mlp", r"trunk.blocks.\1.ffn"),
        ("mixtral", r"\.experts\.", ".specialists."),
        ("qwen3_5", r"^model\.language_model\.", "text."),
    ],
)
def test_the_printed_rename_fixes_the_checkpoint(make, model_type, pattern, replacement):
    folder = make(model_type)
    rename(folder, pattern, replacement)
    finding = only_finding(folder)
    assert finding.code == "renamed-tensors"
    apply_fix(folder, finding.message)
    assert_clean(folder)


@pytest.mark.parametrize(
    ("model_type", "name", "location", "layer"),
    [
        ("llama", "model.layers.1.self_attn.o_proj.weight", "model.layers.1.self_attn.o_proj.weight", 1),
        ("llama", "lm_head.weight", "lm_head.weight", None),
        (
            "mixtral",
            "model.layers.1.block_sparse_moe.experts.7.w3.weight",
            "model.layers.1.mlp.experts.gate_up_proj",
            1,
        ),
        (
            "deepseek_v3",
            "model.layers.3.mlp.gate.e_score_correction_bias",
            "model.layers.3.mlp.gate.e_score_correction_bias",
            3,
        ),
    ],
)
def test_a_missing_tensor_is_named(make, model_type, name, location, layer):
    folder = make(model_type)
    drop(folder, name)
    finding = only_finding(folder)
    assert (finding.code, finding.severity, finding.location, finding.layer) == (
        "missing-tensor",
        "error",
        location,
        layer,
    )
    assert name in finding.message


def test_a_text_only_upload_is_valid_only_for_text(make):
    folder = make("llava")
    drop(folder, "vision_tower|projector")
    (folder / "processor_config.json").unlink()
    assert [finding.code for finding in check(str(folder)).findings] == ["missing-tensor", "missing-processor"]
    assert_clean(folder, modalities=["text"])
    drop(folder, r"layers\.0\.mlp\.up_proj")
    assert only_finding(folder, modalities=["text"]).code == "missing-tensor"


def test_one_misshapen_tensor_blames_no_key(make):
    folder, name = make("llama"), "model.layers.1.mlp.down_proj.weight"
    with tensors_of(folder) as tensors:
        tensors[name] = tensors[name].T
    finding = only_finding(folder)
    assert (finding.code, finding.location, finding.key) == ("misshapen-tensor", name, None)
    assert "[512, 256] where the config gives [256, 512]" in finding.message
    assert "transposed" in finding.message


def test_a_tensor_with_no_parameter_is_an_error(make):
    folder = make("llama")
    with tensors_of(folder) as tensors:
        tensors |= {f"model.layers.{layer}.self_attn.q_norm.weight": torch.ones(64) for layer in range(2)}
    finding = only_finding(folder)
    assert (finding.code, finding.severity) == ("unexpected-tensor", "error")
    assert "model.layers.{0-1}.self_attn.q_norm.weight" in finding.message


def test_harmless_extras_give_no_finding(make):
    folder = make("llama", tie_word_embeddings=True, num_nextn_predict_layers=1)
    with tensors_of(folder) as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        for name in ("self_attn.rotary_emb.inv_freq", "self_attn.k_scale", "self_attn.v_scale", "attn.masked_bias"):
            tensors[f"model.layers.0.{name}"] = torch.ones(1)
        for name in ("model.layers.2.eh_proj.weight", "mtp.fc.weight", "model.layers.0.attn.bias"):
            tensors[name] = torch.ones(2, 2)
    result = check(str(folder))
    assert result.findings == []
    assert ["tied and also stored" in gap.reason for gap in result.gaps] == [True]


def test_a_tied_head_stored_without_the_embeddings_is_a_warning(make):
    folder = make("llama", tie_word_embeddings=True)
    rename(folder, "model.embed_tokens", "lm_head")
    finding = only_finding(folder)
    assert (finding.code, finding.severity) == ("tied-head", "warning")


def test_a_base_models_names_load(make):
    folder = make("gpt2")
    rename(folder, r"^transformer\.", "")
    assert_clean(folder)
