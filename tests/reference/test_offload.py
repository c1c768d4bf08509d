"""A reference whose weights stay in files gives the very numbers of one that is in memory."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file

from difftest.engines.hf import cache, encoding
from difftest.errors import BadUsage, CouldNotTest
from difftest.reference.model import ReferenceModel
from difftest.reference.offload import choice
from difftest.reference.offload.store import Page, Store
from difftest.reference.offload.tensor import Paged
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
def both(monkeypatch, tmp_path):
    """The reference of a folder: resident, then paged."""

    def load(folder, **keys):
        request = PlanRequest(checkpoint=str(folder), reference=str(folder), dtype="bfloat16", **keys)
        request.threads, references = torch.get_num_threads(), []
        for limit in ("1", "0"):
            monkeypatch.setenv(choice.VARIABLE, limit)
            references.append(ReferenceModel(request, tmp_path))
        return references

    return load


def logits(reference, dtype, planned=None):
    """Of a prefill and a decode step."""
    torch.manual_seed(0)
    model = reference.model(dtype)
    encoded = encoding.with_images(planned, reference.frontend) if planned else {}
    ids = encoded["input_ids"][0].tolist() if planned else IDS
    with torch.no_grad():
        prefill = model(**encoding.model_inputs(ids, encoded, model))
        return torch.cat([prefill["logits"], model(**cache.decode_inputs(model, prefill, 8, len(ids)))["logits"]], 1)


def assert_same(resident, paged, planned=None, dtypes=DTYPES):
    for dtype in dtypes:
        # Mapped from a file, a weight has the file's alignment, by which some CPUs choose the order of a sum.
        for parameter in resident.model(dtype).parameters():
            parameter.data = parameter.data.clone()
        assert torch.equal(logits(paged, dtype, planned), logits(resident, dtype, planned))
        kinds = [[(name, p.dtype) for name, p in side.model(dtype).named_parameters()] for side in (resident, paged)]
        assert kinds[0] == kinds[1]
        assert all(isinstance(parameter, Paged) for parameter in paged.model(dtype).parameters())
        assert not any(isinstance(parameter, Paged) for parameter in resident.model(dtype).parameters())


@pytest.mark.parametrize("family", ["gemma2", "mixtral", "deepseek_v3", "gpt_oss", "mamba2", "qwen3_next", "lfm2"])
def test_paged_and_resident_agree_exactly_with_nothing_copied(both, made, family):
    resident, paged = both(made(family))
    assert_same(resident, paged)
    assert paged.store.spill_file is None


def test_a_vision_tower(both, made, tmp_path):
    from PIL import Image

    Image.effect_mandelbrot((60, 90), (-2, -1, 1, 1), 20).convert("RGB").save(tmp_path / "image.png")
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Look."}]}]
    assert_same(*both(made("qwen2_5_vl")), PlannedInput(name="a", messages=chat, images=[str(tmp_path / "image.png")]))


def test_converted_weights_are_spilled_once_for_both_dtypes(both, made):
    folder = made("gpt2")
    tensors = {name: tensor.bfloat16() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    resident, paged = both(folder)
    assert_same(resident, paged)
    assert paged.store.spill_file.size == sum(t.nbytes for name, t in tensors.items() if ".c_" in name and t.ndim == 2)


def test_mixed_dtypes_a_stored_tied_head_and_a_missing_tensor(both, made):
    folder = made("llama", tie_word_embeddings=True)
    tensors = {name: tensor.float() * 1.001 for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors |= {name: tensor.half() for name, tensor in tensors.items() if "mlp" in name}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    del tensors["model.layers.1.self_attn.q_proj.weight"]
    save_file(tensors, folder / "model.safetensors")
    resident, paged = both(folder)
    assert_same(resident, paged, dtypes=(*DTYPES, "float16"))
    assert paged.missing == resident.missing == ["model.layers.1.self_attn.q_proj.weight"]
    assert paged.model("float32").lm_head.weight is paged.model("float32").model.embed_tokens.weight


def test_a_pickled_checkpoint(both, made):
    folder = made("llama")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    size = choice.float32_bytes(folder)
    (folder / "model.safetensors").unlink()
    assert_same(*both(folder))
    assert choice.float32_bytes(folder) == pytest.approx(size, rel=0.1)


def test_a_patch_writes_to_the_weights_and_not_to_the_checkpoint(both, made, tmp_path):
    folder = made("mixtral")
    stored = (folder / "model.safetensors").read_bytes()
    (tmp_path / "patch.py").write_text(PATCH, encoding="utf-8")
    resident, paged = both(folder, patch=f"{tmp_path}/patch.py:apply")
    assert torch.equal(logits(paged, "float32"), logits(resident, "float32"))
    assert torch.equal(logits(paged, "bfloat16"), logits(resident, "bfloat16"))
    assert not torch.equal(logits(paged, "float32"), logits(both(folder)[1], "float32"))
    assert (folder / "model.safetensors").read_bytes() == stored


def test_no_read_is_larger_than_a_slice_and_loading_reads_nothing(both, made, monkeypatch):
    resident, paged = both(made("mixtral"))
    sizes, read_into = [], Page.read_into
    monkeypatch.setattr(
        Page, "read_into", lambda page, to, start: (sizes.append(to.nbytes), read_into(page, to, start))
    )
    monkeypatch.setattr("difftest.reference.offload.tensor.SLICE_BYTES", 1 << 15)
    model = paged.model("float32")
    assert not sizes
    torch.testing.assert_close(logits(paged, "float32"), logits(resident, "float32"), rtol=1e-5, atol=1e-5)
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
    paged = Paged.spilled(Store(tmp_path), weight)
    with mode():
        assert torch.equal(use(paged), use(weight))


def test_a_file_that_shrinks_is_an_error(both, made):
    folder = made("llama")
    paged = both(folder)[1]
    paged.model("float32")
    (folder / "model.safetensors").write_bytes(b"")
    with pytest.raises(CouldNotTest, match=r"model\.safetensors ends early"):
        logits(paged, "float32")


def test_the_limit_follows_free_memory_unless_it_is_set(monkeypatch):
    monkeypatch.delenv(choice.VARIABLE, raising=False)
    assert 0 < choice.resident_limit() <= 2e9
    monkeypatch.setattr(choice, "_free_memory", lambda: [90e9, 3e9])
    assert choice.resident_limit() == 1e9
    monkeypatch.setenv(choice.VARIABLE, "40")
    assert choice.resident_limit() == 40e9
    for bad in ("much", "-1", "nan"):
        monkeypatch.setenv(choice.VARIABLE, bad)
        with pytest.raises(BadUsage, match="Give a number of GB"):
            choice.resident_limit()
