"""Tensor conventions and cache layouts, on tensors whose right answer is known."""

import pytest
import torch

from difftest.reference import cache_layouts, conventions

BRANCH, RESIDUAL = torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(0))
SUM = BRANCH + RESIDUAL


@pytest.mark.parametrize(
    ("slots", "name"),
    [
        ({"out": [SUM]}, "out"),
        ({"out": [BRANCH], "out.residual": [RESIDUAL]}, "out + residual"),
        ({"out": [SUM], "out.residual": [RESIDUAL]}, "out"),
        ({"out": [BRANCH], "out.stream": [SUM]}, "out.stream"),
        ({"out": [BRANCH, RESIDUAL]}, "partial out"),
        ({"out": [SUM[:, :4], SUM[:, 4:]]}, "sharded out"),
        ({"out": [BRANCH / 4, BRANCH * 0.75], "out.residual": [RESIDUAL] * 2}, "partial out + residual"),
    ],
)
def test_the_best_fitting_convention_is_chosen(slots, name):
    assert conventions.best(list(conventions.candidates(slots)), SUM).name == name


@pytest.mark.parametrize("wrong", [SUM * 1.1, SUM * 0])
def test_one_bad_rank_is_not_read_as_a_partial_sum(wrong):
    _, rank = conventions.best(list(conventions.candidates({"out": [SUM, wrong]})), SUM).worst(SUM)
    assert rank == 1


CACHE = torch.randn(3, 2, 8, generator=torch.Generator().manual_seed(1))
STATE = torch.randn(3, 2, 4, 4, generator=torch.Generator().manual_seed(2))
CONV = torch.randn(3, 8, 4, generator=torch.Generator().manual_seed(3))


@pytest.mark.parametrize(
    ("kind", "engine", "reference", "rank", "ranks"),
    [
        ("key", CACHE[:, 1:], CACHE, 1, 2),
        ("key", CACHE[:, 1:], CACHE, 2, 4),
        ("key", CACHE[..., [0, 4, 1, 5, 2, 6, 3, 7]], CACHE, 0, 1),
        ("state", STATE.mT, STATE, 0, 1),
        ("conv", CONV[..., 1:].mT, CONV, 0, 1),
        ("conv", CONV[:, [2, 3, 6, 7], 1:], CONV, 1, 2),
    ],
)
def test_the_reference_cache_is_converted_to_the_engine_layout(kind, engine, reference, rank, ranks):
    assert torch.equal(cache_layouts.find_layout(kind, engine, reference, rank, ranks, 8)(reference), engine)


@pytest.mark.parametrize(("rotated_rows", "is_layout"), [(slice(None), True), (slice(1, None), False)])
def test_a_rotation_of_all_keys_is_a_layout_but_one_of_decode_keys_is_not(rotated_rows, is_layout):
    engine = CACHE.clone()
    first, second = CACHE[rotated_rows].chunk(2, -1)
    engine[rotated_rows] = torch.cat([0.8 * first - 0.6 * second, 0.6 * first + 0.8 * second], -1)
    laid_out = cache_layouts.find_layout("key", engine, CACHE, 0, 1, 8)(CACHE)
    assert torch.allclose(laid_out, engine if is_layout else CACHE, atol=1e-5)
