"""Provenance, readings and layouts, on tensors whose right answer is known."""

import pytest
import torch
from torch import nn

from difftest.engines.hf import layouts, readings
from difftest.engines.observe.provenance import Provenance
from difftest.engines.observe.weights import Audit


def audited(load, patch=lambda model: None):
    model = nn.Linear(4, 6, bias=True).requires_grad_(False)
    provenance = Provenance(model)
    stored = {"q": torch.arange(16.0).view(4, 4), "k": torch.ones(2, 4), "spare": torch.ones(6)}
    with provenance.watching():
        load(model, dict(provenance.follow(stored.items())))
    audit = Audit(model, provenance, torch.float32)
    patch(model)
    audit.verify()
    return audit


def fuse(model, tensors):
    model.weight[:4].copy_(tensors["q"])
    model.weight[4:].copy_(tensors["k"].double())


def test_tensors_are_followed_to_their_slices():
    audit = audited(fuse)
    assert {name: arrival.slices for name, arrival in audit.arrivals.items()} == {
        "q": ["weight[0:4]"],
        "k": ["weight[4:6]"],
        "spare": [],
    }
    assert audit.unwritten == {"bias": 1.0}
    assert not any(arrival.changed for arrival in audit.arrivals.values())


def test_a_tensor_that_another_overwrites_has_changed():
    def overlap(model, tensors):
        model.weight[:4].copy_(tensors["q"])
        model.weight[:2].copy_(tensors["k"])

    arrivals = audited(overlap).arrivals
    assert (bool(arrivals["q"].changed), arrivals["k"].changed) == (True, None)


def test_a_loader_may_rework_what_it_loaded_and_a_patch_may_not():
    def rework(model, tensors):
        fuse(model, tensors)
        model.weight.copy_(-model.weight.exp())

    assert not any(arrival.changed for arrival in audited(rework).arrivals.values())
    arrivals = audited(fuse, lambda model: model.weight[4:].mul_(2)).arrivals
    assert (arrivals["q"].changed, arrivals["k"].changed) == (None, "its norm is 2 times what was loaded")


def test_a_tensor_used_in_part_leaves_the_rest_unwritten():
    audit = audited(lambda model, tensors: model.weight[:3].copy_(tensors["q"][:3]))
    assert sum(audit.arrivals["q"].read.values()) == 12
    assert audit.unwritten["weight"] == 0.5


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
def test_the_reading_that_fits_is_taken(slots, name):
    assert readings.best(list(readings.readings(slots)), SUM).name == name


@pytest.mark.parametrize("wrong", [SUM * 1.1, SUM * 0])
def test_one_bad_rank_is_not_read_as_a_partial_sum(wrong):
    _, rank = readings.best(list(readings.readings({"out": [SUM, wrong]})), SUM).worst(SUM)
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
def test_the_reference_is_laid_out_as_the_engine_holds_it(kind, engine, reference, rank, ranks):
    assert torch.equal(layouts.arrangement(kind, engine, reference, rank, ranks, 8)(reference), engine)


@pytest.mark.parametrize(("turned_rows", "is_layout"), [(slice(None), True), (slice(1, None), False)])
def test_keys_all_turned_alike_are_a_layout_and_keys_turned_in_decode_are_not(turned_rows, is_layout):
    engine = CACHE.clone()
    first, second = CACHE[turned_rows].chunk(2, -1)
    engine[turned_rows] = torch.cat([0.8 * first - 0.6 * second, 0.6 * first + 0.8 * second], -1)
    laid_out = layouts.arrangement("key", engine, CACHE, 0, 1, 8)(CACHE)
    assert torch.allclose(laid_out, engine if is_layout else CACHE, atol=1e-5)
