"""Weight provenance, tested on tensors whose destinations are known."""

import torch
from torch import nn

from difftest.observe.provenance import Provenance
from difftest.observe.weights import Audit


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


def test_a_transform_by_the_loader_is_not_a_change_but_one_by_a_patch_is():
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


def test_a_tensor_is_followed_through_a_kernel_that_returns_nothing():
    """The engines' kernels for quantising a weight as it is loaded fill an argument in this way."""
    library = torch.library.Library("difftest_tests", "FRAGMENT")
    library.impl(library.define("fill(Tensor(a!) out, Tensor x) -> ()"), lambda out, x: (out.copy_(x), None)[1], "CPU")

    def through_kernel(model, tensors):
        torch.ops.difftest_tests.fill(filled := torch.empty(4, 4), tensors["q"])
        model.weight[:4].copy_(filled)

    assert audited(through_kernel).arrivals["q"].parameters == ["weight"]
