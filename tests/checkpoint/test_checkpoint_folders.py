import shutil
import subprocess
import sys

import huggingface_hub
import pytest
import torch

from difftest.checkpoint.architecture import parameter_names
from difftest.checkpoint.files import fetch, headers, stored_dtype
from difftest.checkpoint.folder import shard_names, side_files
from difftest.checkpoint.keys import keys_with_value
from difftest.checkpoint.layers import keep_layers
from difftest.checkpoint.truncate import first_layers
from difftest.errors import BadUsage, CouldNotTest
from tests.support.editing import assert_clean, edited, load, shard, tensors_of


def test_the_drivers_modules_import_no_torch():
    modules = ", ".join(f"difftest.checkpoint.{name}" for name in ("files", "truncate", "keys", "check", "tiny"))
    code = f"import sys, difftest.cli.checkpoint, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_only_one_copy_of_the_weights_is_selected():
    names = ["config.json", "consolidated.safetensors", "model.safetensors", "onnx/config.json", "tf_model.h5", "a.py"]
    assert shard_names(names, {}) == ["model.safetensors"]
    assert side_files(names) == ["config.json", "a.py"]


def test_offline_the_cached_copy_is_used_if_it_is_complete(make, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub/models--someone--model"
    snapshot = shutil.copytree(make("llama"), repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    shard(snapshot, lambda name: 1 + (".1." in name))
    assert fetch("someone/model", None) == snapshot
    assert_clean("someone/model")
    (snapshot / "model-00002.safetensors").unlink()
    with pytest.raises(CouldNotTest, match="HF_HUB_OFFLINE"):
        fetch("someone/model", None)
    assert_clean(first_layers(fetch("someone/model", None, layers=1), 1, tmp_path / "cut"))


@pytest.mark.parametrize("model", ["./absent", "a/b/c", __file__, ""])
def test_a_name_that_is_not_a_checkpoint_is_bad_usage(model):
    with pytest.raises(BadUsage):
        fetch(model, None)


def test_the_dtype_comes_from_the_config_or_else_the_headers(make):
    folder = make("llama", dtype="float16")
    with edited(folder) as config:
        config["text_config"] = {"torch_dtype": "bfloat16"}
        del config["dtype"]
    assert stored_dtype(folder) == "bfloat16"
    with edited(folder) as config:
        del config["text_config"]
    assert stored_dtype(folder) == "float16"


@pytest.mark.parametrize("model_type", ["gemma3_text", "deepseek_v3", "gpt2", "qwen3_5"])
def test_the_first_layers_keep_their_weights(make, tmp_path, model_type):
    folder = make(model_type)
    full = load(folder).state_dict()
    with tensors_of(folder) as tensors:
        tensors["mtp.fc.weight"] = torch.ones(2)
    shard(folder, lambda name: 1 + ("embed" in name or "wte" in name))
    cut = first_layers(folder, 1, tmp_path / "cut")
    assert_clean(cut)
    model = load(cut)
    assert model.config.get_text_config().num_hidden_layers == 1
    assert all(torch.equal(tensor, full[name]) for name, tensor in model.state_dict().items())
    assert [(cut / f"model-0000{number}.safetensors").is_symlink() for number in (1, 2)] == [False, True]
    assert first_layers(folder, 99, tmp_path / "all") == folder


def test_per_layer_embeddings_are_cut_too(make, tmp_path):
    folder = make("gemma4_text")
    full, cut = load(folder).model, load(first_layers(folder, 2, tmp_path / "cut")).model
    width = cut.embed_tokens_per_layer.weight.shape[1]
    assert torch.equal(cut.embed_tokens_per_layer.weight, full.embed_tokens_per_layer.weight[:, :width])
    assert torch.equal(cut.per_layer_model_projection.weight, full.per_layer_model_projection.weight[:width])


def test_every_way_of_numbering_layers_is_cut():
    text = {
        "num_hidden_layers": 4,
        "hybrid_override_pattern": "M*ME",
        "no_rope_layers": [1, 0, 1, 1],
        "mlp_only_layers": [0, 3],
        "linear_attn_config": {"kda_layers": [1, 2, 3], "full_attn_layers": [4]},
        "eos_token_id": [5, 6, 7, 8],
        "first_k_dense_replace": 3,
        "num_nextn_predict_layers": 1,
    }
    tower = {"num_hidden_layers": 4}
    assert keep_layers({"text_config": text, "vision_config": tower}, [0, 3], 4) == {
        "vision_config": tower,
        "text_config": {
            "num_hidden_layers": 2,
            "hybrid_override_pattern": "ME",
            "no_rope_layers": [1, 1],
            "mlp_only_layers": [0, 1],
            "linear_attn_config": {"kda_layers": [1], "full_attn_layers": [2]},
            "eos_token_id": [5, 6, 7, 8],
            "first_k_dense_replace": 1,
            "num_nextn_predict_layers": 0,
        },
    }


def test_tensors_are_traced_through_renames(make):
    folder = make("llava")
    names = parameter_names(load(folder), [*headers(folder), "stray.weight"])
    assert names.pop("stray.weight") == []
    assert all(len(found) == 1 for found in names.values())
    assert names["language_model.model.norm.weight"] == ["model.language_model.norm.weight"]


def test_a_size_is_traced_to_its_keys():
    config = {"v_head_dim": 64, "eos_token_id": 64, "tie": True, "text_config": {"linear": {"head_dim": 64}, "n": 1}}
    assert keys_with_value(config, 64) == ["v_head_dim", "text_config.linear.head_dim"]
    assert keys_with_value(config, 1) == ["text_config.n"]
