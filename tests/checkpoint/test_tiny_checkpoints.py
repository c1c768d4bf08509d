import pytest
import torch
import transformers
from PIL import Image

from difftest.checkpoint.check import check
from difftest.checkpoint.files import headers, read_config, stored_dtype
from difftest.checkpoint.keys import leaves
from difftest.checkpoint.tiny import build, shrink
from difftest.errors import BadUsage
from tests.support.editing import assert_clean, edited, load, logits, only_finding, rename
from tests.support.quantise import w4a16

FULL, SLIDING = "full_attention", "sliding_attention"
WIDE = {"hidden_size": 384, "num_attention_heads": 12, "num_key_value_heads": 4, "intermediate_size": 640}


@pytest.mark.parametrize("model_type", ["gpt2", "gemma3_text", "deepseek_v3", "qwen3_next", "lfm2", "mamba2", "jamba"])
def test_a_text_architecture_builds_small_and_runs(make, model_type):
    folder = make(model_type)
    assert_clean(folder)
    assert sum(header.size for header in headers(folder).values()) < 12_000_000
    assert logits(folder).std() > 0.1


@pytest.mark.parametrize("model_type", ["llava", "pixtral", "qwen2_5_vl", "qwen3_5", "gemma3", "idefics3", "internvl"])
@torch.no_grad()
def test_an_image_goes_through_the_processor_and_changes_the_answer(make, model_type):
    folder = make(model_type)
    assert_clean(folder)
    model, processor = load(folder), transformers.AutoProcessor.from_pretrained(folder)
    answers = []
    for colour in ("red", "blue"):
        content = [{"type": "image", "image": Image.new("RGB", (90, 61), colour)}, {"type": "text", "text": "Hm?"}]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": content}], tokenize=True, return_dict=True, return_tensors="pt"
        )
        answers.append(model(**inputs).logits[0, -1])
    assert not torch.allclose(*answers, atol=1e-3)


def test_a_build_is_repeatable_and_has_no_constant_parameter(make, tmp_path):
    build("qwen2", {}, tmp_path / "again")
    assert (make("qwen2") / "model.safetensors").read_bytes() == (tmp_path / "again/model.safetensors").read_bytes()
    assert all(parameter.std() > 0.03 for parameter in load(tmp_path / "again").parameters())


def test_every_kind_of_layer_is_present_with_sizes_that_engines_accept(make):
    gemma, deepseek = read_config(make("gemma3_text")), read_config(make("deepseek_v3"))
    assert (set(gemma["layer_types"]), gemma["sliding_window"], gemma["head_dim"]) == ({FULL, SLIDING}, 16, 64)
    assert 0 < deepseek["first_k_dense_replace"] < deepseek["num_hidden_layers"]
    assert (deepseek["kv_lora_rank"], deepseek["qk_rope_head_dim"], deepseek["scoring_func"]) == (512, 64, "sigmoid")


@pytest.mark.parametrize(
    ("model_type", "given", "follows"),
    [
        ("gpt2", {"hidden_size": 128, "num_hidden_layers": 3}, {"n_embd": 128, "n_layer": 3, "n_head": 2}),
        ("qwen3", {"layer_types": [FULL, SLIDING, FULL], "use_sliding_window": True}, {"num_hidden_layers": 3}),
        (
            "qwen2",
            {"num_hidden_layers": 3, "max_window_layers": 2, "use_sliding_window": True},
            {"layer_types": [FULL, FULL, SLIDING]},
        ),
        ("gemma3_text", {"num_hidden_layers": 2}, {"layer_types": [SLIDING, FULL]}),
        ("deepseek_v3", {"num_hidden_layers": 2}, {"first_k_dense_replace": 1}),
        ("deepseek_v3", {"first_k_dense_replace": 1}, {"num_hidden_layers": 2}),
        ("lfm2", {"num_hidden_layers": 3}, {"layer_types": ["conv", FULL, "conv"], "conv_dim": 256}),
        ("llava", {"text_config": {"model_type": "qwen2", "hidden_size": 128}}, {"text_config.num_attention_heads": 2}),
        ("llama", {"dtype": "bfloat16", "for_the_engine": 7}, {}),
    ],
)
def test_the_given_config_overrides_defaults_and_the_rest_is_derived(make, model_type, given, follows):
    saved = dict(leaves(read_config(make(model_type, **given))))
    wanted = follows if model_type == "gpt2" else dict(leaves(given)) | follows
    assert {key: saved[key] for key in wanted} == wanted


@pytest.mark.parametrize(
    ("model_type", "given", "says"),
    [
        ("qwen3moe", {}, 'Did you mean "qwen3_moe"'),
        ("llama", {"hidden_act": "swoosh"}, "swoosh"),
        ("llama", {"vocab_size": 100}, "vocab_size"),
        ("llama", {"hidden_size": 65536}, "parameters"),
    ],
)
def test_a_wrong_request_says_what_is_wrong(tmp_path, model_type, given, says):
    with pytest.raises(BadUsage, match=says):
        build(model_type, given, tmp_path)


def test_a_shrunk_checkpoint_keeps_kinds_head_sizes_keys_and_files(make, tmp_path):
    kinds = [FULL, FULL, FULL, SLIDING, FULL]
    source = make("qwen3", **WIDE, head_dim=48, layer_types=kinds, use_sliding_window=True, odd=1, dtype="bfloat16")
    (source / "own.py").write_text("raise SystemExit")
    with edited(source) as config:
        del config["attention_bias"]
    shrink(str(source), out := tmp_path / "out")
    small = read_config(out)
    assert small.keys() == config.keys()
    assert (small["layer_types"], small["head_dim"], small["hidden_size"]) == ([FULL, SLIDING], 48, 256)
    assert {header.dtype for header in headers(out).values()} == {"BF16"}
    assert stored_dtype(out) == "bfloat16"
    assert all((out / name).read_bytes() == (source / name).read_bytes() for name in ("own.py", "tokenizer.json"))
    assert logits(out).isfinite().all()


def test_a_shrunk_checkpoint_keeps_faults_and_says_that_quantisation_is_lost(make, tmp_path):
    source = w4a16(make("mistral", **WIDE, head_dim=64), tmp_path / "quantised")
    rename(source, "^model", "trunk")
    with edited(source) as config:
        del config["head_dim"]
    losses = shrink(str(source), out := tmp_path / "out")
    assert ["quantisation (compressed-tensors) is not kept" in loss for loss in losses] == [True]
    renamed, misshapen = check(str(out)).findings
    assert renamed.code == "renamed-tensors"
    assert "imply head_dim 64 and the config implies 32" in misshapen.message


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("phi3", WIDE),
        ("qwen3_moe", {**WIDE, "num_experts": 12, "moe_intermediate_size": 288, "num_hidden_layers": 3}),
        ("deepseek_v3", {"hidden_size": 336, "num_attention_heads": 6, "num_key_value_heads": 6, "q_lora_rank": 80}),
        ("qwen3_vl", {"text_config": WIDE, "vision_config": {"depth": 4, "hidden_size": 160, "num_heads": 5}}),
    ],
)
def test_headers_alone_give_the_shapes_that_the_class_would(make, tmp_path, model_type, settings):
    source = make(model_type, **settings)
    assert not [loss for loss in shrink(str(source), tmp_path / "known") if "renumbered" not in loss]
    assert_clean(tmp_path / "known")
    with edited(source) as config:
        config.update(model_type="tomorrow", architectures=["TomorrowForCausalLM"])
    assert "cannot build this architecture" in " ".join(shrink(str(source), tmp_path / "unknown"))
    assert headers(tmp_path / "unknown") == headers(tmp_path / "known")
    assert sum(header.size for header in headers(tmp_path / "known").values()) < sum(
        h.size for h in headers(source).values()
    )
    assert only_finding(tmp_path / "unknown").code == "unknown-architecture"
