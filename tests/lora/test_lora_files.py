"""Adapters as peft saves them: their check, the reference that runs them, and the measure of an engine's copy."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from difftest.checkpoint.check import check
from difftest.checkpoint.lora.injected import Injected, UnsupportedAdapter, import_peft
from difftest.checkpoint.lora.truncate import first_layers
from difftest.checkpoint.tiny import build
from difftest.engines.hf.loading import load_model
from difftest.engines.hf.lora import PeftAdapters
from difftest.errors import CouldNotTest, ExitCode, Unreadable
from difftest.observe.lora import closest
from difftest.trace.lora import LoraAdapter

pytestmark = [pytest.mark.xdist_group("lora-files"), pytest.mark.filterwarnings("ignore")]

IDS = torch.tensor([[3, 9, 27, 81, 243]])
WEIGHTS = "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"


def loaded(folder):
    return load_model(str(folder), "float32", False, {})[0]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A base model, an adapter that peft itself saved for it, and peft's logits with that adapter."""
    import peft

    root = tmp_path_factory.mktemp("lora")
    build("qwen3", {"num_hidden_layers": 2}, root / "base")
    keys = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 3}, "modules_to_save": ["input_layernorm"]}
    targets = ["q_proj", "v_proj", "embed_tokens", "lm_head"]
    torch.manual_seed(0)
    model = peft.get_peft_model(loaded(root / "base"), peft.LoraConfig(target_modules=targets, use_rslora=True, **keys))
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            parameter.add_(0.05 * torch.randn_like(parameter))
        model.save_pretrained(root / "adapter")
        return root / "base", root / "adapter", model.eval()(IDS).logits


@pytest.fixture
def edited(saved, tmp_path):
    def edit(tensors=lambda tensors: tensors, **config):
        folder = shutil.copytree(saved[1], tmp_path / "adapter")
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | config))
        save_file(tensors(load_file(saved[1] / WEIGHTS)), folder / WEIGHTS)
        return folder

    return edit


@torch.no_grad()
def test_the_reference_is_peft_with_an_adapter_and_the_base_model_without(saved):
    base, adapter, expected = saved
    model, adapters = loaded(base), PeftAdapters([LoraAdapter(name="a", folder=str(adapter))])
    before, names = model(IDS).logits, [*model.state_dict()]

    adapters.attach(model)

    with adapters.using("a"):
        torch.testing.assert_close(model(IDS).logits, expected)
    assert not torch.allclose(before, expected, atol=0.1)
    assert torch.equal(model(IDS).logits, before)
    assert [*model.state_dict()] == names


def test_trained_embeddings_beside_an_adapter_are_refused(saved, edited):
    name = "base_model.model.model.embed_tokens.base_layer.weight"
    folder = edited(lambda tensors: tensors | {name: tensors[name].index_fill(0, torch.tensor([7]), 0.1)})

    with pytest.raises(CouldNotTest, match=r"its own model\.embed_tokens\.weight"):
        PeftAdapters([LoraAdapter(name="a", folder=str(folder))]).attach(loaded(saved[0]))


def test_a_sound_adapter_has_no_findings(saved):
    result = check(str(saved[1]))

    assert (result.findings, result.checked) == ([], len(load_file(saved[1] / WEIGHTS)) + 2)


def without(name):
    return lambda tensors: {key: value for key, value in tensors.items() if name not in key}


@pytest.mark.parametrize(
    ("change", "code", "text"),
    [
        ({"r": 4}, "misshapen-tensor", 'Check "r"'),
        ({"r": "8"}, "invalid-adapter", '"r" must be a positive whole number'),
        ({"lora_alpha": None}, "invalid-adapter", '"lora_alpha" is missing'),
        ({"target_modules": ["c_attn"]}, "invalid-adapter", "peft cannot apply this config"),
        ({"target_modules": ["v_proj", "embed_tokens", "lm_head"]}, "unexpected-tensor", "q_proj.lora_A.weight and 3"),
        ({"tensors": without(f"{Q}.lora_B")}, "missing-tensor", "model.layers.0.self_attn.q_proj.lora_B.weight"),
        ({"tensors": without("1.input_layernorm")}, "missing-tensor", "model.layers.1.input_layernorm.weight"),
        ({"tensors": lambda tensors: {}}, "missing-weights", "holds no tensors"),
    ],
)
def test_a_faulty_adapter_is_named(edited, change, code, text):
    (finding,) = check(str(edited(**change))).findings

    assert (finding.severity, finding.code) == ("error", code)
    assert text in finding.message


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"peft_type": "IA3"}, "the method IA3"),
        ({"init_lora_weights": "pissa"}, "the initialisation pissa"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "LoRA on experts"),
        ({"bias": "all"}, "trained biases"),
    ],
)
def test_other_methods_are_refused_by_name(edited, config, name):
    result = check(str(edited(**config)))

    assert result.exit_code == ExitCode.COULD_NOT_TEST
    assert name in result.gaps[-1].reason


@pytest.mark.parametrize(
    ("family", "targets", "stored"),
    [
        ("qwen3_moe", ["q_proj", "gate_proj", "up_proj", "down_proj"], "mlp.experts.0.down_proj"),
        ("mixtral", ["w1", "w2", "w3"], "block_sparse_moe.experts.0.w2"),
        ("mixtral", r".*\.(q_proj|w2)", "block_sparse_moe.experts.0.w2"),
        ("qwen3_moe", "all-linear", "mlp.experts.0.down_proj"),
    ],
)
def test_an_adapter_trained_on_separate_experts_is_refused_by_name(made, edited, family, targets, stored):
    """Before transformers 5 each expert had linear layers of its own, and most published adapters name those."""
    tensors = {f"base_model.model.model.layers.0.{stored}.lora_{part}.weight": torch.ones(8, 8) for part in "AB"}
    plain = {"modules_to_save": None, "rank_pattern": {}, "alpha_pattern": {}, "target_modules": targets}
    result = check(str(edited(lambda _: tensors, base_model_name_or_path=str(made(family)), **plain)))

    assert (result.exit_code, result.findings) == (ExitCode.COULD_NOT_TEST, [])
    assert "adapts experts" in result.gaps[-1].reason


def test_routed_experts_of_linear_layers_are_refused_and_shared_ones_are_not(saved):
    model = loaded(saved[0])
    mlp = model.model.layers[0].mlp
    mlp.shared_experts, mlp.experts = torch.nn.Linear(4, 4), torch.nn.ModuleList([torch.nn.Linear(4, 4)])

    assert Injected(model, import_peft().LoraConfig(target_modules=["shared_experts"])).layers
    with pytest.raises(UnsupportedAdapter, match="adapts experts"):
        Injected(model, import_peft().LoraConfig(target_modules=["experts.0"]))


def test_an_adapter_is_cut_with_its_model(saved, tmp_path):
    kept = load_file(first_layers(saved[1], 1, tmp_path) / WEIGHTS)

    assert {*kept} == {name for name in load_file(saved[1] / WEIGHTS) if ".layers.1." not in name}


def test_an_update_is_measured_against_the_shard_that_a_rank_holds():
    torch.manual_seed(0)
    a, b, other = torch.randn(4, 16), torch.randn(12, 4), torch.randn(6, 4)

    def measured(pairs, rows=slice(None)):
        return closest(pairs, rows, a, b, padded=False)

    assert measured([(a[:, 8:], b)]) == pytest.approx((1, 0), abs=1e-6)
    assert measured([(a, other), (a, 0.5 * b[6:])], slice(6, 12)) == pytest.approx((0.5, 0), abs=1e-6)
    assert measured([(a, other), (a, b[6:])], slice(0, 6))[1] > 0.3
    assert measured([(a, 0 * b)]) == (0, 0)
    with pytest.raises(Unreadable, match="no shard"):
        measured([(a, b[:5])])
