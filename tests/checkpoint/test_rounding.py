"""The arithmetic of quantising, and the decoding of FP4, on values that can be checked by hand."""

import pytest
import torch

from benchmarks.quantised import formats
from difftest.checkpoint.decoding import decoded
from difftest.checkpoint.rounding import nearest, rounded
from difftest.cpu.kernels import quantised
from difftest.trace.rounding import Rounding


@pytest.mark.parametrize(
    ("form", "values", "expected"),
    [
        ("e4m3", [17, 19, 1000, -1000], [16, 20, 448, -448]),
        ("e5m2", [9, 11, 1e6], [8, 12, 57344]),
        ("int8", [2.5, 3.5, 200, -200], [2, 4, 127, -128]),
        ("e2m1", [0.25, 0.75, 2.5, 3.5, 5, -5.1, 9], [0, 1, 2, 4, 4, -6, 6]),
    ],
)
def test_ties_go_to_even_and_large_values_saturate(form, values, expected):
    assert nearest(torch.tensor(values).float(), form).tolist() == expected


@pytest.mark.parametrize(
    ("rounding", "scale", "expected"),
    [
        (Rounding("int8"), None, [[254, 2, 0], [0, 0, 0]]),
        (Rounding("int8", 1), None, [[254, 2, 0], [0.25, 0, 0]]),
        (Rounding("int8", 1, 2), None, [[254, 2, 0.5], [0.25, 0, 0]]),
        (Rounding("int8", static=True), 0.5, [[63.5, 2.5, 0.5], [0, 0, 0]]),
        (Rounding("e2m1", 1, 2, power_of_two=True), None, [[256, 0, 0.5], [0.25, 0, 0]]),
    ],
)
def test_each_scale_covers_its_part(rounding, scale, expected):
    found = rounded(torch.tensor([[254, 2.4, 0.5], [0.25, 0, 0]]), rounding, scale)
    torch.testing.assert_close(found, torch.tensor(expected).float())


def test_asymmetric_integers_span_the_range_of_a_token():
    values = torch.tensor([[10.0, 11.4, 265.0]])
    assert rounded(values, Rounding("int8", 1, symmetric=False)).tolist() == [[10, 11, 265]]


def test_mxfp4_experts_decode_as_in_transformers():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.arange(256, dtype=torch.uint8).view(2, 4, 2, 16)
    scales = torch.arange(120, 136, dtype=torch.uint8).view(2, 4, 2)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    found = decoded(
        "e.down_proj", {"e.down_proj_blocks": blocks, "e.down_proj_scales": scales}, {"quant_method": "mxfp4"}
    )
    assert torch.equal(found, expected)
    assert torch.equal(quantised.from_fp4(blocks[1].flatten(1), scales[1]), expected[1].T)


@pytest.mark.parametrize("form", [formats.NVFP4, formats.MODELOPT_NVFP4, formats.MXFP4])
def test_an_fp4_weight_decodes_to_about_what_was_encoded(form):
    weight = 0.1 * torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
    parts = {f"p.{role}": part for role, part in form.encode(weight).items()}
    assert (decoded("p.weight", parts, form.config) - weight).norm() < 0.15 * weight.norm()
