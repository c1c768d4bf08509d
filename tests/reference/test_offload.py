"""An offloaded reference gives exactly the same numbers as one in memory."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file

from difftest.engines.hf import cache, encoding
from difftest.errors import BadUsage, CouldNotTest
from difftest.reference.model import ReferenceModel
from difftest.reference.offload import limit
from difftest.reference.offload.store import DiskStorage, WeightStore
from difftest.reference.offload.tensor import OffloadedTensor
from difftest.trace.plan import PlannedInput, PlanRequest

IDS = [5, 9, 5, 30, 31, 7, 12]
DTYPES = ("float32", "bfloat16")
PATCH = """
import torch

def apply(model):
    attention, experts = model.model.layers[0].self_attn, model.model.layers[1].mlp.experts
    attention.q_proj.weight.mul_(1.5)
    attention.k_proj.weight.data[3:9, ::2] = 0.25
    attention.v_proj.weight.data = attention.v_proj.weight.data.flip(0)
    attention.o_proj.weight = torch.nn.Parameter(attention.o_proj.weight * 2)
    experts.down_proj[1].copy_(experts.down_proj[0])
    torch.neg(experts.gate_up_proj[2], out=experts.gate_up_proj.data[2])
    model.model.embed_tokens.weight[5] += 1
"""


@pytest.fixture
def load_both(monkeypatch, tmp_path):
    """Return a function that loads a folder's reference twice: in memory, then offloaded."""

    def load(folder, **keys):
        request = PlanRequest(checkpoint=str(folder), reference=str(folder), dtype="bfloat16", **keys)
        request.threads, references = torch.get_num_threads(), []
        for gigabytes in ("1", "0"):
            monkeypatch.setenv(limit.VARIABLE, gigabytes)
            references.append(ReferenceModel(request, tmp_path))
        return references

    return load


def logits(reference, dtype, planned=None):
    """Return the logits of a prefill and one decode step."""
    torch.manual_seed(0)
    model = reference.model(dtype)
    encoded = encoding.with_media(planned, reference.frontend) if planned else {}
    ids = encoded["input_ids"][0].tolist() if planned else IDS
    with torch.no_grad():
        prefill = model(**encoding.model_inputs(ids, encoded, model))
        return torch.cat([prefill["logits"], model(**cache.decode_inputs(model, prefill, 8, len(ids)))["logits"]], 1)


def assert_same(resident, offloaded, planned=None, dtypes=DTYPES):
    for dtype in dtypes:
        torch.manual_seed(0)  # as in `logits`, since a missing tensor is drawn at random while the model loads
        # A mapped weight has its file's alignment, and on some CPUs the alignment changes the order of a sum.
        for parameter in resident.model(dtype).parameters():
            parameter.data = parameter.data.clone()
        assert torch.equal(logits(offloaded, dtype, planned), logits(resident, dtype, planned))
        kinds = [
            [(name, p.dtype) for name, p in side.model(dtype).named_parameters()] for side in (resident, offloaded)
        ]
        assert kinds[0] == kinds[1]
        assert all(isinstance(parameter, OffloadedTensor) for parameter in offloaded.model(dtype).parameters())
        assert not any(isinstance(parameter, OffloadedTensor) for parameter in resident.model(dtype).parameters())


@pytest.mark.parametrize("family", ["gemma2", "mixtral", "deepseek_v3", "gpt_oss", "mamba2", "qwen3_next", "lfm2"])
def test_offloaded_and_resident_agree_exactly_with_nothing_copied(load_both, made, family):
    resident, offloaded = load_both(made(family))
    assert_same(resident, offloaded)
    assert offloaded.store.spill_file is None


def test_a_vision_tower(load_both, made, tmp_path):
    from PIL import Image

    Image.effect_mandelbrot((60, 90), (-2, -1, 1, 1), 20).convert("RGB").save(tmp_path / "image.png")
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Look."}]}]
    assert_same(
        *load_both(made("qwen2_5_vl")), PlannedInput(name="a", messages=chat, images=[str(tmp_path / "image.png")])
    )


def test_converted_weights_are_spilled_once_for_both_dtypes(load_both, made):
    folder = made("gpt2")
    tensors = {name: tensor.bfloat16() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    resident, offloaded = load_both(folder)
    assert_same(resident, offloaded)
    assert offloaded.store.spill_file.size == sum(
        t.nbytes for name, t in tensors.items() if ".c_" in name and t.ndim == 2
    )


def test_mixed_dtypes_a_stored_tied_head_and_a_missing_tensor(load_both, made):
    folder = made("llama", tie_word_embeddings=True)
    tensors = {name: tensor.float() * 1.001 for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors |= {name: tensor.half() for name, tensor in tensors.items() if "mlp" in name}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    del tensors["model.layers.1.self_attn.q_proj.weight"]
    save_file(tensors, folder / "model.safetensors")
    resident, offloaded = load_both(folder)
    assert_same(resident, offloaded, dtypes=(*DTYPES, "float16"))
    assert offloaded.missing == resident.missing == ["model.layers.1.self_attn.q_proj.weight"]
    assert offloaded.model("float32").lm_head.weight is offloaded.model("float32").model.embed_tokens.weight


def test_a_pickled_checkpoint(load_both, made):
    folder = made("llama")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    size = limit.float32_bytes(folder)
    (folder / "model.safetensors").unlink()
    assert_same(*load_both(folder))
    assert limit.float32_bytes(folder) == pytest.approx(size, rel=0.1)


def test_a_patch_writes_to_the_weights_and_not_to_the_checkpoint(load_both, made, tmp_path):
    folder = made("mixtral")
    stored = (folder / "model.safetensors").read_bytes()
    (tmp_path / "patch.py").write_text(PATCH, encoding="utf-8")
    resident, offloaded = load_both(folder, patch=f"{tmp_path}/patch.py:apply")
    assert torch.equal(logits(offloaded, "float32"), logits(resident, "float32"))
    assert torch.equal(logits(offloaded, "bfloat16"), logits(resident, "bfloat16"))
    assert not torch.equal(logits(offloaded, "float32"), logits(load_both(folder)[1], "float32"))
    assert (folder / "model.safetensors").read_bytes() == stored


def test_no_read_is_larger_than_a_slice_and_loading_reads_nothing(load_both, made, monkeypatch):
    resident, offloaded = load_both(made("mixtral"))
    sizes, read_into = [], DiskStorage.read_into
    monkeypatch.setattr(
        DiskStorage, "read_into", lambda backing, to, start: (sizes.append(to.nbytes), read_into(backing, to, start))
    )
    monkeypatch.setattr("difftest.reference.offload.tensor.SLICE_BYTES", 1 << 15)
    model = offloaded.model("float32")
    assert not sizes
    torch.testing.assert_close(logits(offloaded, "float32"), logits(resident, "float32"), rtol=1e-5, atol=1e-5)
    assert max(sizes) <= 1 << 15 < min(model.lm_head.weight.nbytes, model.model.layers[0].mlp.experts.down_proj.nbytes)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "use",
    [
        lambda w: w[1].T.reshape(-1)[::3] + 0,
        lambda w: w[torch.tensor([[2, 0], [2, 1]])],
        lambda w: w[torch.tensor([-1])],
        lambda w: w[torch.tensor([True, False, True])],
        lambda w: w.index_select(0, torch.tensor([1, 1])),
        lambda w: torch.cat(w.chunk(2, 1), 2),
        lambda w: w[0].view(torch.int32) + 0,
        lambda w: torch.tensor(w[2, 1:].tolist()),
        lambda w: copy.deepcopy(w[1]) * w[0, 0, 1].item(),
        lambda w: torch.nn.functional.linear(torch.eye(4)[None], w[1], w[0, :, 0]),
    ],
)
def test_views_and_reads(tmp_path, monkeypatch, use, mode):
    monkeypatch.setattr("difftest.reference.offload.tensor.SLICE_BYTES", 64)
    weight = torch.randn(3, 6, 4)
    offloaded = OffloadedTensor.spilled(WeightStore(tmp_path), weight)
    with mode():
        assert torch.equal(use(offloaded), use(weight))


def test_a_file_that_shrinks_is_an_error(load_both, made):
    folder = made("llama")
    offloaded = load_both(folder)[1]
    offloaded.model("float32")
    (folder / "model.safetensors").write_bytes(b"")
    with pytest.raises(CouldNotTest, match=r"model\.safetensors ends early"):
        logits(offloaded, "float32")


def test_the_limit_follows_free_memory_unless_it_is_set(monkeypatch):
    monkeypatch.delenv(limit.VARIABLE, raising=False)
    assert 0 < limit.resident_limit() <= 2e9
    monkeypatch.setattr(limit, "_free_memory", lambda: [90e9, 3e9])
    assert limit.resident_limit() == 1e9
    monkeypatch.setenv(limit.VARIABLE, "40")
    assert limit.resident_limit() == 40e9
    for bad in ("much", "-1", "nan"):
        monkeypatch.setenv(limit.VARIABLE, bad)
        with pytest.raises(BadUsage, match="Give a number of GB"):
            limit.resident_limit()
