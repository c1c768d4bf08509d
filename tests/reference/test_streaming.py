"""A streamed reference runs all inputs a layer at a time, and each gets what it would get alone."""

import json
from contextlib import ExitStack
from functools import partial

import pytest
import torch
from torch.overrides import TorchFunctionMode

from difftest.checkpoint.dequantise import dequantised
from difftest.engines.hf import encoding
from difftest.observe.structure import find_points
from difftest.observe.wrapping import wrapped
from difftest.reference import together
from difftest.reference.disk import File
from difftest.reference.model import ReferenceModel, upcasting
from difftest.reference.offload import limit
from difftest.reference.offload.cache import Shelf, WeightCache
from difftest.reference.offload.placement import Placement, choose
from difftest.reference.offload.sources import Stored
from difftest.reference.offload.store import Run, WeightStore
from difftest.reference.offload.tensor import OffloadedTensor
from difftest.trace.plan import Plan, PlannedInput, PlanRequest
from tests.support.quantise import w4a16

GB = 10**9
INPUTS = [PlannedInput(name=str(n), ids=[*range(3 + n, 12 + 9 * n)], decode_ids=[]) for n in range(4)]


@pytest.fixture
def read(monkeypatch):
    """The number of bytes of each read from a checkpoint."""
    sizes, fill = [], File.fill

    def counting(file, buffer, offset):
        sizes.extend([len(buffer)] * file.name.endswith(".safetensors"))
        fill(file, buffer, offset)

    monkeypatch.setattr(File, "fill", counting)
    return sizes


@pytest.fixture
def load(monkeypatch, tmp_path):
    def reference(folder, gigabytes):
        monkeypatch.setenv(limit.VARIABLE, gigabytes)
        floats = dequantised(folder, tmp_path / "floats") or folder
        request = PlanRequest(checkpoint=str(folder), reference=str(floats), dtype="float32")
        request.threads = torch.get_num_threads()
        return ReferenceModel(request, tmp_path)

    return reference


def forward(model, planned):
    with torch.no_grad(), upcasting(model):
        return model(**encoding.model_inputs(planned.ids, {}, model))["logits"]


def run_all(reference, work=forward, dtype="float32"):
    model = reference.model(dtype)
    if reference.store is None:  # a mapped weight has its file's alignment, which can change the order of a sum
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()
    plan = Plan(dtype=dtype, inputs=INPUTS, points=[*find_points(model)])
    return together.each(reference, plan, partial(work, model), INPUTS, dtypes=[dtype], doing="testing")


def same(first, second):
    return len(first) == len(second) == len(INPUTS) and all(map(torch.equal, first, second))


def size_of(folder):
    return (folder / "model.safetensors").stat().st_size


@pytest.mark.parametrize("quantise", [None, w4a16])
def test_each_weight_is_read_once_and_nothing_is_copied(made, tmp_path, load, read, quantise):
    folder = quantise(made("mixtral"), tmp_path / "quantised") if quantise else made("mixtral")
    streamed = load(folder, "0")
    assert same(run_all(streamed), run_all(load(folder, "1")))
    assert 0.5 * size_of(folder) < sum(read) <= size_of(folder)
    assert streamed.store.spill_file is None
    assert not quantise or size_of(tmp_path / "floats") < size_of(folder) / 20


def test_a_dequantised_weight_is_rearranged_as_it_is_read(made, tmp_path, load):
    reference = load(w4a16(made("llama"), tmp_path / "quantised"), "0")
    weight = reference.model("float32").model.layers[0].mlp.up_proj.weight.data

    def rearranged(values):
        halves = [half.T.contiguous() for half in values.chunk(2, 1)]
        return torch.cat([torch.stack(halves).mT, values.unflatten(0, (2, -1)).mT.reshape(2, len(values), -1)], 2)

    reference.store.loading = True
    lazy = rearranged(weight)
    assert isinstance(lazy, OffloadedTensor)
    assert torch.equal(lazy.read(), rearranged(weight.read()))


def test_an_input_sees_only_its_own_hooks_and_modes(made, load, monkeypatch):
    monkeypatch.setattr("difftest.cpu.kernels.upcast.SLOW_DTYPES", {torch.bfloat16})

    class Scaled(TorchFunctionMode):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result * self.factor if func is torch.rsqrt else result

    def work(model, planned):
        factor, last = 2 + int(planned.name), model.model.layers[-1]
        last.self_attn.scaling = 1 / factor
        with ExitStack() as stack:
            stack.enter_context(last.mlp.register_forward_hook(lambda module, args, output: output * factor))
            stack.enter_context(wrapped(torch.nn.functional, "silu", lambda f, x, **keys: f(x, **keys) + factor))
            stack.enter_context(Scaled(factor))
            return forward(model, planned)

    folder, linear = made("llama"), torch.nn.functional.linear
    assert same(run_all(load(folder, "0"), work, "bfloat16"), run_all(load(folder, "1"), work, "bfloat16"))
    assert torch.nn.functional.linear is linear


def test_waiting_inputs_hold_no_activations_and_a_failure_unwinds_them(made, load):
    reference, outputs, ended = load(made("llama"), "0"), {}, []

    def work(model, planned):
        def keep(module, args, kwargs):
            outputs[planned.name] = args[0], next(value for value in kwargs.values() if hasattr(value, "layers"))

        def check(module, args):
            hidden, cache = outputs["3"]
            raise ValueError(hidden.numel(), type(cache.layers[0].keys).__name__)

        first, second = model.model.layers[:2]
        with ExitStack() as stack:
            stack.callback(ended.append, planned.name)
            stack.enter_context(first.register_forward_pre_hook(keep, with_kwargs=True))
            stack.enter_context(second.mlp.register_forward_pre_hook(check))
            forward(model, planned)

    with pytest.raises(ValueError, match="0, 'OffloadedTensor'"):
        run_all(reference, work)
    assert ended == ["0", "1", "2", "3"]
    assert not any(module._forward_pre_hooks for module in reference.model("float32").modules())


@pytest.mark.parametrize("shares", [[1.0], [0.4, 0.4, 0.4]])
def test_weights_that_fit_on_the_devices_are_read_once_for_all_passes(made, load, read, monkeypatch, shares):
    """The CPU stands in for every GPU."""
    folder = made("llama")
    expected, size = run_all(load(folder, "1")), size_of(folder)
    kept = tuple(int(share * size) for share in shares)
    placement = Placement("gpu", kept) if len(kept) == 1 else Placement("spread", kept, layer=size)
    monkeypatch.setattr(limit, "placement_of", lambda folder: placement)
    monkeypatch.setattr("difftest.reference.model.Shelf", lambda device, room: Shelf(torch.device("cpu"), room))
    reference = load(folder, "0")
    assert same(run_all(reference), expected)
    run_all(reference, dtype="bfloat16")
    held = [sum(tensor.nbytes for tensor in shelf.tensors.values()) for shelf in reference.store.cache.shelves]
    assert all(0 < used <= room for used, room in zip(held, kept, strict=True))
    assert 0.95 * size < sum(held) == sum(read) <= size


def test_a_weight_on_another_device_is_copied_to_the_first_for_one_layer(tmp_path, read):
    """torch's meta device, which refuses to be mixed with the CPU, stands in for the GPU that computes."""
    first, second = Shelf(torch.device("meta"), 100), Shelf(torch.device("cpu"), 100)
    store = WeightStore(tmp_path, WeightCache([first, second], layer=100))
    (path := tmp_path / "model.safetensors").write_bytes(bytes(range(160)))
    near, far = (Stored(store.file(path), offset, 40, torch.bfloat16) for offset in (0, 80))

    def devices():
        for source in (near, far):
            Run(source, 8, 16, (torch.float16, torch.float32)).read_into(torch.empty(16, device="meta"), store)
        return [store.cache.stored(source, 8, 16, first.device).device.type for source in (near, far)]

    with store.cache.holding():
        assert devices() == ["meta", "meta"]
    assert devices() == ["meta", "cpu"]
    assert (read, first.room, second.room) == ([80, 80], 20, 20)


@pytest.mark.parametrize(
    ("stored", "gpus", "limit_is_set", "expected"),
    [
        (0.9, [80], False, Placement("memory")),
        (16, [], False, Placement("streamed", layer=30 * GB)),
        (16, [80], False, Placement("gpu", (64 * GB,))),
        (64, [80, 80], False, Placement("gpu", (64 * GB,))),
        (65, [80], False, Placement("streamed", layer=64 * GB)),
        (65, [80, 40], False, Placement("spread", (48 * GB, 36 * GB), 16 * GB)),
        (140, [80, 80], False, Placement("streamed", layer=64 * GB)),
        (140, [80, 80, 80], False, Placement("spread", (48 * GB, 72 * GB, 72 * GB), 16 * GB)),
        (16, [80, 80], True, Placement("streamed", layer=64 * GB)),
        (3, [6], False, Placement("streamed", layer=2 * GB)),
        (3, [1], False, Placement("streamed")),
    ],
)
def test_placement(stored, gpus, limit_is_set, expected):
    sizes = {"float32": 2 * stored * GB, "stored": stored * GB, "limit": 2 * GB, "host": 90 * GB}
    assert choose(**sizes, limit_is_set=limit_is_set, gpus=[free * GB for free in gpus]) == expected


def test_a_quantised_model_is_placed_by_its_stored_size(made, tmp_path, monkeypatch):
    folder = w4a16(made("llama"), tmp_path / "quantised")
    monkeypatch.delenv(limit.VARIABLE, raising=False)
    monkeypatch.setattr(limit, "resident_limit", lambda: 0)
    monkeypatch.setattr(limit, "free_gpu_memory", lambda: [4 * GB + size_of(folder)])
    floats = dequantised(folder, tmp_path / "floats")
    assert limit.placement_of(floats) == Placement("gpu", (size_of(folder),))
    assert "quantization_config" not in json.loads((floats / "config.json").read_text())
