from functools import partial

import pytest
import torch
from transformers import GptOssConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from difftest.cpu.kernels import experts, quantised, upcast
from difftest.errors import CouldNotTest


def test_biased_experts_with_a_clamped_swiglu_equal_those_of_gpt_oss():
    torch.manual_seed(0)
    config = GptOssConfig(hidden_size=8, intermediate_size=6, num_local_experts=3, experts_implementation="eager")
    theirs = GptOssExperts(config).requires_grad_(False)
    for parameter in theirs.parameters():
        parameter.normal_(std=3)  # wide enough to reach the clamps
    activation = partial(experts.swiglu_clamped_before, limit=7.0, alpha=1.702, beta=1.0, interleaved=True)
    ours = experts.Experts(
        theirs.gate_up_proj.mT, theirs.down_proj.mT, activation, theirs.gate_up_proj_bias, theirs.down_proj_bias
    )
    x, (weights, chosen) = torch.randn(10, 8), torch.rand(10, 3).topk(2)
    torch.testing.assert_close(ours(x, weights, chosen), theirs(x, chosen, weights), atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize(("weight_on_input", "expected"), [(False, 18.0), (True, 9.0)])
def test_the_router_weight_scales_input_or_output_and_other_ranks_experts_add_nothing(weight_on_input, expected):
    run = experts.Experts(
        torch.full((1, 1, 1), 2.0), torch.ones(1, 1, 1), torch.square, weight_on_input=weight_on_input
    )
    assert run(torch.tensor([[3.0]]), torch.tensor([[0.5, 9.0]]), torch.tensor([[0, -1]])).item() == expected


def test_the_two_clamped_swiglus_differ_above_the_limit():
    x = torch.tensor([5.0, -5.0])
    assert experts.swiglu_clamped_after(x, limit=1.0).item() == -1.0
    assert experts.swiglu_clamped_before(x, limit=1.0).item() == pytest.approx(-0.7310586)


def test_a_bias_affects_the_choice_but_not_the_weight():
    weights, chosen = experts.choose(torch.tensor([[0.3, 0.2, 0.1]]), 2, torch.tensor([0, 0, 1.0]), renormalize=True)
    assert chosen.tolist() == [[2, 0]]
    torch.testing.assert_close(weights, torch.tensor([[0.25, 0.75]]))


def test_a_tie_goes_to_the_lower_expert():
    assert experts.choose(torch.ones(1, 64), 3, None, renormalize=False)[1].tolist() == [[0, 1, 2]]


def words(*rows):
    return torch.tensor(rows, dtype=torch.int64).to(torch.int32)


def test_integers_unpack_from_the_low_bits_and_take_their_group_scale():
    weight = quantised.from_packed_integers(words([0xFEDC3210]), torch.tensor([[1.0, 10.0]]), bits=4)
    assert weight.tolist() == [[-8, -7, -6, -5, 40, 50, 60, 70]]


def test_zero_points_are_packed_along_the_rows():
    weight = quantised.from_packed_integers(words([0x04030201], [0x04030201]), torch.ones(2, 1), 8, words([0x0301]))
    assert weight.tolist() == [[0, 1, 2, 3], [-2, -1, 0, 1]]


def test_groups_need_not_be_contiguous():
    groups = torch.tensor([1, 0, 0, 1])
    weight = quantised.from_packed_integers(words([0x81818181]), torch.tensor([[2.0, 3.0]]), 8, column_groups=groups)
    assert weight.tolist() == [[3, 2, 2, 3]]


def test_a_width_that_straddles_words_is_refused():
    with pytest.raises(CouldNotTest, match="3-bit"):
        quantised.from_packed_integers(words([0]), torch.ones(1, 1), bits=3)


@pytest.mark.parametrize(
    ("scale", "block", "expected"),
    [
        (2.0, None, [[2, 2, 2]] * 3),
        ([2.0, 3.0], None, [[2, 2, 2], [2, 2, 2], [3, 3, 3]]),
        ([[1.0], [2.0], [3.0]], None, [[1, 1, 1], [2, 2, 2], [3, 3, 3]]),
        ([[1.0, 2.0], [3.0, 4.0]], [2, 2], [[1, 1, 2], [1, 1, 2], [3, 3, 4]]),
    ],
    ids=["tensor", "shard", "row", "ragged blocks"],
)
def test_each_fp8_scale_covers_its_part(scale, block, expected):
    ones = torch.ones(3, 3).to(torch.float8_e4m3fn)
    assert quantised.from_fp8(ones, torch.tensor(scale), [2, 1], block).tolist() == expected


class EngineParameter(torch.nn.Parameter):
    pass


@pytest.mark.parametrize("kind", [torch.nn.Parameter, EngineParameter])
def test_an_upcast_linear_sums_in_float32_and_rounds_once(monkeypatch, kind):
    monkeypatch.setattr(upcast, "SLOW_DTYPES", {torch.bfloat16})
    torch.manual_seed(0)
    rows, weight, bias = (torch.randint(-9, 9, shape).bfloat16() for shape in ((9, 4096), (600, 4096), (600,)))
    given = []

    def original(*operands):
        given.append(operands[1].dtype)
        return torch.nn.functional.linear(*operands)

    found = upcast.linear(original, rows, kind(weight, requires_grad=False), bias)

    assert torch.equal(found, (rows.double() @ weight.double().T + bias.double()).bfloat16())
    assert given == [torch.float32] * 3
