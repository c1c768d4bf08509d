"""The key, the second checkpoint's files, and what is refused. No engine runs."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from difftest.bisect import repro
from difftest.case import Overrides, load_case
from difftest.case.model import Seeded
from difftest.checkpoint import tiny
from difftest.errors import BadUsage, CouldNotTest
from difftest.reference import second_checkpoint as second
from difftest.runner import RunOptions, second_checkpoint
from difftest.trace.plan import Plan

WEIGHTS, NORM = "model.safetensors", "model.norm.weight"


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    tiny.build("qwen3", {"tie_word_embeddings": True}, folder := tmp_path_factory.mktemp("first"))
    return folder


@pytest.fixture
def edited(first, tmp_path):
    def edit(tensors=lambda stored: stored, **keys):
        folder = shutil.copytree(first, tmp_path / "second")
        save_file(tensors(load_file(folder / WEIGHTS)), folder / WEIGHTS)
        (folder / "config.json").write_text(json.dumps(json.loads((first / "config.json").read_text()) | keys))
        return folder

    return edit


@pytest.fixture
def case(tmp_path):
    def load(text, **flags):
        (tmp_path / "case.yaml").write_text(f"model: {{tiny: qwen3}}\n{text}")
        return load_case(tmp_path / "case.yaml", Overrides(**flags))

    return load


def test_the_second_checkpoint_is_one_of_the_cases_files(case, edited, tmp_path):
    folder, loaded = edited(), case("reload: ./second")

    assert loaded.files == [folder]
    assert loaded.map_files(lambda path: tmp_path / "node").reload == str(tmp_path / "node")
    assert repro.content(loaded, None, loaded.candidates[0])["reload"] == str(folder)


def test_the_flag_replaces_the_key(case):
    assert case("reload: a/b", reload="{seed: 3}").reload == Seeded(seed=3)


@pytest.mark.parametrize(
    ("value", "problem"),
    [("./absent", "no folder"), ("[a, b]", "found a list"), ("{sed: 1}", '"seed"'), ("{config: {a: 1}}", '"tiny"')],
)
def test_a_wrong_value_is_named_with_its_line(case, value, problem):
    with pytest.raises(BadUsage, match=f"case.yaml:2: .*{problem}"):
        case(f"reload: {value}")


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("lora: tiny", "LoRA adapters"),
        ("speculative: ngram", "speculative decoding"),
        ("engines: {a: {url: 'http://127.0.0.1:1/v1'}}", "a server"),
        ("engines: {vllm: {args: {load_format: dummy}}}", "another loader"),
        ("reference: vllm", "vllm as the reference"),
        ("", "--served"),
    ],
)
def test_what_cannot_be_judged_is_refused_by_name(case, text, name):
    def refuse(loaded):
        second_checkpoint.refuse_case(loaded)
        second_checkpoint.refuse_setup(loaded, loaded.candidates[0], RunOptions(served=True))

    with pytest.raises(CouldNotTest, match=f'"reload" together with {name}'):
        refuse(case(f"reload: {{seed: 1}}\n{text}"))


def test_a_seed_changes_every_tensor(first, tmp_path):
    second.write_seeded(first, 1, tmp_path)

    assert second.equal_tensors(first, tmp_path, load_file(first / WEIGHTS), "bfloat16") == []


def test_a_change_that_the_dtype_rounds_away_is_no_change(first, edited, tmp_path):
    folder = edited(lambda stored: stored | {NORM: stored[NORM].bfloat16().float()})
    checkpoints = second_checkpoint.Checkpoints(first, folder)

    def compare(dtype):
        plan = Plan(dtype=dtype, inputs=[], reference="transformers", parameters={NORM: [NORM]})
        checkpoints.compare(plan, lambda job, **given: second.equal_tensors(*given.values()))

    compare("float32")
    assert checkpoints.equal == []
    with pytest.raises(CouldNotTest, match="the same weights in bfloat16"):
        compare("bfloat16")


def test_a_checkpoint_as_a_trainer_saves_it_fits(first, edited, tmp_path):
    def saved(stored):
        narrow = {name: tensor.bfloat16() for name, tensor in stored.items()}
        return narrow | {"lm_head.weight": narrow["model.embed_tokens.weight"].clone()}

    folder = edited(saved, use_cache=False, dtype="bfloat16", transformers_version="4.57.0", pad_token_id=3)
    (folder / "tokenizer.json").unlink()

    second.write_updated(first, folder, out := tmp_path / "updated", False)

    assert (out / WEIGHTS).resolve() == (folder / WEIGHTS).resolve()
    assert (out / "tokenizer.json").resolve() == (first / "tokenizer.json").resolve()


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"rms_norm_eps": 0.5}, "different configs: rms_norm_eps is 1e-06 in the first and 0.5 in the second"),
        ({"tensors": lambda stored: stored | {NORM: torch.ones(3)}}, rf"{NORM} is \[\d+\] in the first and \[3\]"),
        ({"tensors": lambda stored: {k: v for k, v in stored.items() if k != NORM}}, f"{NORM} is only in the first"),
    ],
)
def test_another_model_is_refused(first, edited, tmp_path, change, problem):
    with pytest.raises(CouldNotTest, match=problem):
        second.write_updated(first, edited(**change), tmp_path / "updated", False)
