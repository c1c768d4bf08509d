"""How a case names its adapters, and which requests they get. No model is loaded."""

import json
from pathlib import Path

import pytest
import yaml

from difftest.bisect import repro
from difftest.case import Overrides, load_case, load_targets
from difftest.errors import BadUsage
from difftest.reference import lora_workload, workload
from difftest.runner.adapters import CaseAdapters
from difftest.trace.lora import LoraAdapter
from difftest.trace.paths import OPTIONAL
from difftest.trace.plan import Plan, PlannedInput


def adapter_folder(folder, base="owner/base", weights="adapter_model.safetensors"):
    folder.mkdir(parents=True)
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base}))
    (folder / weights).touch()
    return folder


@pytest.fixture
def case_with(tmp_path):
    adapter_folder(tmp_path / "sql")
    adapter_folder(tmp_path / "runs/sql")

    def load(overrides=None, **keys):
        (tmp_path / "case.yaml").write_text(yaml.safe_dump({"model": "owner/base", **keys}))
        return load_case(tmp_path / "case.yaml", overrides)

    return load


def named(case, root):
    return {one.name: one.path.removeprefix(f"{root}/") if one.path else one.tiny for one in case.lora}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("./sql", {"sql": "sql"}),
        ("sql/", {"sql": "sql"}),
        ("owner/tuned", {"tuned": "owner/tuned"}),
        ("tiny", {"tiny": {}}),
        ({"tiny": None}, {"tiny": {}}),
        (["mine=sql", {"name": "wide", "tiny": {"r": 32}}], {"mine": "sql", "wide": {"r": 32}}),
        (["sql", "runs/sql", "./sql"], {"sql": "sql", "sql-2": "runs/sql"}),
    ],
)
def test_each_spelling_of_the_key(case_with, tmp_path, value, expected):
    assert named(case_with(lora=value), tmp_path) == expected


@pytest.mark.parametrize(
    "args",
    [
        {"lora_modules": ["a=sql", '{"name": "b", "path": "runs/sql"}']},
        {"lora_paths": {"a": "sql", "b": "runs/sql"}},
        {"lora_paths": ["a=sql", {"lora_name": "b", "lora_path": "runs/sql"}]},
    ],
)
def test_the_engines_own_arguments_become_the_cases_adapters(case_with, tmp_path, args):
    case = case_with(engines={"vllm": {"args": args | {"max_loras": 2}}})

    assert named(case, tmp_path) == {"a": "sql", "b": "runs/sql"}
    assert case.engines[0].args == {"max_loras": 2}


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("./sqll", r'case.yaml:1: lora: there is no folder .* Did you mean "sql"'),
        ("./runs", "has no adapter_config.json.*such as .*runs/sql"),
        ("./sql/adapter_config.json", "is a file. Give the adapter's folder"),
        ({"r": 8}, 'unknown key "r"'),
        ({"path": "sql", "tiny": {}}, 'exactly one of "path" and "tiny"'),
        (7, "expected an adapter's folder"),
    ],
)
def test_a_bad_adapter_is_refused_at_its_line(case_with, value, message):
    with pytest.raises(BadUsage, match=message):
        case_with(lora=value)


def test_the_flag_replaces_the_key(case_with, tmp_path):
    case = case_with(Overrides(lora=["{tiny: {r: 2}}", str(tmp_path / "runs/sql")]), lora="sql")

    assert named(case, tmp_path) == {"tiny": {"r": 2}, "sql": "runs/sql"}


@pytest.mark.parametrize("weights", ["adapter_model.safetensors", "adapter_model.bin"])
def test_an_adapter_as_the_target_brings_its_base(tmp_path, weights):
    (tmp_path / "models/base").mkdir(parents=True)
    (tmp_path / "models/base/config.json").write_text("{}")
    folder = adapter_folder(tmp_path / "out/step-10", "models/base", weights)

    (case,) = load_targets([folder])

    assert (case.model, named(case, tmp_path)) == (str(tmp_path / "models/base"), {"step-10": "out/step-10"})
    assert Overrides().arguments(case, None)[1:] == ["--lora", f"step-10={folder}"]


def test_a_base_on_another_machine_is_named(tmp_path):
    with pytest.raises(BadUsage, match=r"'/mnt/train/base', which is not on this machine.*--lora"):
        load_targets([adapter_folder(tmp_path / "tuned", "/mnt/train/base")])


def test_an_adapter_in_the_hub_cache_brings_its_base(tmp_path, monkeypatch):
    from huggingface_hub import constants

    for name in ("tuned", "base"):
        (tmp_path / f"models--owner--{name}/refs").mkdir(parents=True)
        (tmp_path / f"models--owner--{name}/refs/main").write_text("abc")
    tuned, base = (tmp_path / f"models--owner--{name}/snapshots/abc" for name in ("tuned", "base"))
    adapter_folder(tuned)
    base.mkdir(parents=True)
    for name in ("config.json", "model.safetensors"):
        (base / name).write_text("{}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    adapters = CaseAdapters(*load_targets(["owner/tuned"]))

    assert adapters.fetch_base("owner/tuned", None, layers=None) == base
    assert adapters.folders == {"tuned": tuned}


def test_adapters_go_to_a_ray_node_and_into_a_reproduction(case_with, tmp_path):
    case = case_with(lora=["sql", "owner/tuned", {"tiny": {}}, {"tiny": {"r": 2}}], engines=["vllm"])

    assert case.files == [tmp_path / "sql"]
    assert case.map_files(lambda path: Path("/node", path.name)).lora[0].path == "/node/sql"
    (tmp_path / "runs/repro.yaml").write_text(repro.text(repro.content(case, None, case.engines[0]), lambda text: text))
    assert load_case(tmp_path / "runs/repro.yaml").lora == case.lora


def test_one_round_holds_the_base_and_every_adapter_behind_the_same_prefix():
    def filler(count, skip):
        return list(range(skip, skip + count))

    inputs = [PlannedInput(name=str(length), ids=filler(length, 200)) for length in (5, 90, 7)]
    plan = Plan(dtype="float32", inputs=inputs, adapters=[LoraAdapter(name=name, folder="") for name in "ab"])
    workload.arrange(plan, list(OPTIONAL), filler)
    lora_workload.arrange(plan, filler)

    by_name = {planned.name: planned for planned in plan.inputs}
    first, mixed = by_name["lora-a"], [planned for planned in plan.inputs if planned.adapter_test]
    assert [by_name[name].adapter for name in ("5", "90", "7", "repeated-prefix")] == ["a", "b", "a", "b"]
    assert [planned for planned in plan.inputs if planned.round == first.round + 1] == mixed
    assert [planned.adapter for planned in mixed] == ["a", None, "b", "a"]
    base = by_name["base-model-first"]
    assert (base.adapter, base.round, base.ids[0] != first.ids[0]) == (None, first.round, True)
    starts = [(p.tenant, p.ids[: workload.CHUNK]) for p in (*mixed, first, first, first, base)]
    assert starts[:4] == starts[4:]
    alone = [planned for planned in plan.inputs if planned.name.endswith("-alone")]
    assert [(p.adapter, len(p.ids), p.round - mixed[0].round) for p in alone] == [
        ("a", 1, 1),
        ("b", 1, 2),
        (None, 1, 3),
    ]
    assert by_name["one-token"].round > alone[-1].round
