import pytest
import torch
from safetensors.torch import load_file

from difftest.checkpoint.architecture import parameter_names
from difftest.checkpoint.check import check
from difftest.checkpoint.dequantise import Dequantiser, dequantised
from difftest.checkpoint.files import headers, read_config
from difftest.errors import CouldNotTest
from tests.support.editing import apply_fix, assert_clean, drop, edited, load, only_finding, shard, tensors_of
from tests.support.quantise import fp8, pack, w4a16

GROUP = 32


def _affine(weight, bits=4):
    """Return random codes [out, in], zero points and scales [out, groups], and a shuffled group index [in]."""
    rows, columns = weight.shape
    generator = torch.Generator().manual_seed(rows + columns)
    codes = torch.randint(0, 2**bits, (rows, columns), generator=generator)
    zeros = torch.randint(0, 2**bits, (rows, columns // GROUP), generator=generator)
    scales = torch.rand(rows, columns // GROUP, generator=generator)
    return codes, zeros, scales, (torch.randperm(columns, generator=generator) // GROUP).int()


def gptq(weight):
    codes, zeros, scales, groups = _affine(weight)
    parts = {"qweight": pack(codes).T, "qzeros": pack((zeros.T - 1) % 16), "scales": scales.T, "g_idx": groups}
    return parts, (codes - zeros[:, groups]) * scales[:, groups]


def awq(weight):
    codes, zeros, scales, _ = _affine(weight)

    def interleaved(values):
        return pack(values.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1))

    parts = {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}
    return parts, (codes - zeros.repeat_interleave(GROUP, 1)) * scales.repeat_interleave(GROUP, 1)


def asymmetric_int8(weight):
    codes, zeros, scales, groups = _affine(weight, 8)
    parts = {"weight_packed": pack(codes, 8), "weight_zero_point": pack(zeros.T, 8).T, "weight_scale": scales}
    parts |= {"weight_g_idx": groups, "weight_shape": torch.tensor(weight.shape)}
    return parts, (codes - zeros[:, groups]) * scales[:, groups]


def fp8_blocks(weight):
    codes, scales = weight.to(torch.float8_e4m3fn), 1 + weight[::96, ::96].abs()
    spread = scales.repeat_interleave(96, 0).repeat_interleave(96, 1)[: len(codes), : codes.shape[1]]
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread


def fp8_tensor(weight):
    codes = weight.to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": torch.tensor(3.0), "input_scale": torch.tensor(2.0)}, codes.float() * 3


INT8 = {"num_bits": 8, "type": "int", "symmetric": False, "strategy": "group", "group_size": GROUP}
FORMATS = {
    gptq: {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": True},
    awq: {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"},
    fp8_blocks: {"quant_method": "fp8", "weight_block_size": [96, 96]},
    fp8_tensor: {"quant_method": "fp8", "activation_scheme": "static"},
    asymmetric_int8: {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"all": {"targets": ["re:.*_proj$"], "weights": INT8}},
    },
}


def encode(folder, encoder):
    expected = {}
    with tensors_of(folder) as tensors:
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            parts, expected[name] = encoder(tensors.pop(name))
            tensors |= {name.removesuffix("weight") + role: part for role, part in parts.items()}
    with edited(folder) as config:
        config["quantization_config"] = FORMATS[encoder]
    return expected


@pytest.mark.parametrize("encoder", FORMATS)
def test_each_format_checks_clean_and_dequantises_exactly(make, tmp_path, encoder):
    folder = make("llama")
    expected = encode(folder, encoder)
    shard(folder, lambda name: 1 + ("scale" in name))
    assert_clean(folder)
    plain = dequantised(folder, tmp_path / "plain")
    assert "quantization_config" not in read_config(plain)
    loaded = load(plain).state_dict()
    assert all(torch.equal(loaded[name], weight) for name, weight in expected.items())


@pytest.mark.parametrize(("quantise", "error"), [(w4a16, 0.12), (fp8, 0.04)])
def test_quantised_experts_dequantise_close_to_the_original(make, tmp_path, quantise, error):
    original = make("mixtral")
    folder = quantise(original, tmp_path / "quantised")
    assert_clean(folder)
    before, weights = load_file(original / "model.safetensors"), Dequantiser.of(folder)
    after = {name: weights.read(name) for name in weights.weights}
    assert before.keys() == after.keys()
    assert 0 < max((after[name] - before[name]).norm() / before[name].norm() for name in before) < error
    names = parameter_names(load(original), headers(folder))
    assert all(names.values())
    assert names["model.layers.1.block_sparse_moe.experts.2.w3.weight_scale"] == [
        "model.layers.1.mlp.experts.gate_up_proj"
    ]


def test_floats_need_no_copy_and_unknown_layouts_are_refused(make, tmp_path):
    folder = make("llama")
    assert dequantised(folder, tmp_path / "plain") is None
    with edited(folder) as config:
        config["quantization_config"] = {"quant_method": "spherical"}
    assert dequantised(folder, tmp_path / "plain") is None
    with edited(w4a16(folder, tmp_path / "quantised")) as config:
        config["quantization_config"]["format"] = "marlin-24"
    with pytest.raises(CouldNotTest, match="marlin-24"):
        dequantised(tmp_path / "quantised", tmp_path / "plain")


@pytest.mark.parametrize(
    ("encoder", "key", "wrong"),
    [(gptq, "bits", 8), (gptq, "group_size", 128), (awq, "group_size", -1), (asymmetric_int8, "num_bits", 4)],
)
def test_a_wrong_setting_is_named_with_its_fix(make, tmp_path, encoder, key, wrong):
    folder = make("llama")
    encode(folder, encoder)
    with edited(folder) as config:
        settings = config["quantization_config"]
        (settings["config_groups"]["all"]["weights"] if "config_groups" in settings else settings)[key] = wrong
    with pytest.raises(CouldNotTest, match="do not fit"):
        dequantised(folder, tmp_path / "plain")
    finding = only_finding(folder)
    assert finding.key.endswith(f".{key}")
    apply_fix(folder, finding.message)
    assert_clean(folder)


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda config: config.pop("quantization_config"), "has no `quantization_config`"),
        (lambda config: config["quantization_config"]["ignore"].append("re:.*down_proj"), "the config exempts them"),
        (lambda config: config.update(quantization_config=FORMATS[gptq]), "calls for `.qweight`"),
    ],
)
def test_a_config_that_misdescribes_the_tensors_is_an_error(make, tmp_path, change, says):
    folder = w4a16(make("llama"), tmp_path / "quantised")
    with edited(folder) as config:
        change(config)
    finding = only_finding(folder)
    assert (finding.code, finding.severity) == ("quantisation-mismatch", "error")
    assert says in finding.message


def test_lost_scales_and_unlisted_floats_are_errors(make, tmp_path):
    folder = fp8(make("llava"), tmp_path / "quantised")
    drop(folder, r"layers\.1\.mlp\.up_proj\.weight_scale")
    with edited(folder) as config:
        config["quantization_config"]["ignore"].remove("multi_modal_projector.linear_1")
    messages = " ".join(finding.message for finding in check(str(folder)).findings)
    assert "have no `.weight_scale`: language_model.model.layers.1.mlp.up_proj" in messages
    assert "does not list them under `ignore`: multi_modal_projector.linear_1" in messages


def test_a_quantisation_config_over_floats_is_an_error(make):
    folder = make("llama")
    with edited(folder) as config:
        config["quantization_config"] = FORMATS[awq]
    assert "every stored weight is a plain float" in only_finding(folder).message
