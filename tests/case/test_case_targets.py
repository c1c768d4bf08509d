from pathlib import Path, PurePath

import pytest

from difftest.case import Overrides, load_case, load_targets, unique_names
from difftest.errors import BadUsage


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    root = tmp_path / "repository"
    (root / ".git").mkdir(parents=True)
    monkeypatch.chdir(root)
    return root


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def test_paths_are_relative_to_the_file_that_contains_them(root):
    write(
        {
            "difftest.yaml": "timeout: 5\nlayers: 1\nengines:\n"
            "  branch: {engine: vllm, python: venv/python, patch: 'fix.py:apply', args: {a: 1, b: 1}}\n"
            "  rc: {engine: sglang, packages: [rc.whl, './src[all]', 'x>=1', 'git+https://example.org/x@main']}",
            "fix.py": "",
            "cases/difftest.yml": "layers: 2",
            "cases/all.yaml": "model: ../model",
            "cases/one.yaml": "model: a/b\nengines: {branch: {args: {b: 2}}}",
            "model/config.json": "{}",
        }
    )
    (root / "venv").mkdir()
    (root / "venv/python").symlink_to(root / "fix.py")
    everything, one = load_targets(["cases"])
    assert (everything.model, everything.timeout, everything.layers) == (str(root / "model"), 5, 2)
    packages = (f"{root}/rc.whl", f"{root}/src[all]", "x>=1", "git+https://example.org/x@main")
    assert everything.engines[1].packages == packages
    (branch,) = one.engines
    assert (branch.engine, branch.python, branch.args) == ("vllm", root / "venv/python", {"a": 1, "b": 2})
    assert branch.patch == f"{root}/fix.py:apply"


def test_defaults_outside_the_repository_or_in_a_checkpoint_are_not_read():
    write(
        {"../difftest.yaml": "layers: 1", "a.yaml": "model: a/b", "m/config.json": "", "m/difftest.yaml": "layers: 1"}
    )
    assert [case.layers for case in load_targets(["a.yaml", "m"])] == [None, None]


def test_an_error_in_the_defaults_names_that_file():
    write({"difftest.yaml": "\nlayers: x", "cases/a.yaml": "model: a/b"})
    with pytest.raises(BadUsage, match=r"^difftest\.yaml:2: layers"):
        load_case("cases/a.yaml")


def test_folders_are_searched_for_cases_only():
    cases = dict.fromkeys(["cases/x/q.yaml", "cases/y/q.yml", "cases/r.YAML"], "model: a/b")
    others = dict.fromkeys(["cases/.hidden/a.yaml", "cases/m/recipe.yaml", "cases/m/config.json"], "not: a case")
    write(cases | others)
    loaded = load_targets(["cases", "cases/r.YAML", "cases/m/", "org/m", "gpt2"])
    assert [case.name for case in loaded] == ["r", "x-q", "y-q", "cases-m", "org-m", "gpt2"]


def test_names_are_unique_and_safe_as_file_names():
    paths = [PurePath(path) for path in ("/c/q", "/c/q", "/c/q-2", "/c/..", "/c/a\nb", "/c/Q")]
    assert unique_names(paths) == ["q", "q-3", "q-2", "case", "a_b", "Q-4"]


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("cases/qwne.yaml", 'Did you mean "qwen.yaml"'),
        ("./nothing", "there is no file or folder"),
        ("empty", "neither case files"),
        ("empty/notes.txt", "a case file ends in .yaml"),
        ("x" * 5000, "there is no file or folder"),
        ("", "a target is empty"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_targets(target, message):
    write({"cases/qwen.yaml": "model: a/b", "empty/notes.txt": ""})
    with pytest.raises(BadUsage, match=message):
        load_targets([target])


def test_flags_override_the_case():
    write(
        {
            "difftest.yaml": "engines: {v-0.3: {engine: vllm, args: {o: {a: 1}}}}",
            "a.yaml": "model: a/b\nengines: [sglang]\ndtype: fp32\ndecode_steps: 4\ninputs: [{prompt: x}]",
            "p.jsonl": '{"prompt": "z"}',
        }
    )
    overrides = Overrides(
        engines=["v-0.3,vLLM"],
        dtypes=["bf16,fp16"],
        decode_steps=0,
        prompts=["1"],
        inputs=Path("p.jsonl"),
        reference_model="c/d",
        args=["vllm.block-size=16", "v-0.3.o.b=1e-3", "hf.attn_implementation=sdpa"],
    )
    case = load_case("a.yaml", overrides)
    assert (case.dtypes, case.decode_steps) == (("bfloat16", "float16"), 0)
    assert [item.prompt for item in case.inputs] == ["1", "z"]
    assert [setup.args for setup in case.engines] == [{"o": {"a": 1, "b": 0.001}, "block_size": 16}, {"block_size": 16}]
    assert (case.reference.model, case.reference.args) == ("c/d", {"attn_implementation": "sdpa"})


def test_an_argument_for_one_engine_does_not_require_the_other():
    (case,) = load_targets(["a/b"], Overrides(args=["vllm.x=1"], available=lambda setup: False))
    assert [setup.name for setup in case.engines] == ["vllm"]
    assert load_targets(["a/b"], Overrides(args=["reference.x=1"]))[0].engines is None


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (Overrides(engines=["vlm"]), '^--engines: unknown engine "vlm". Did you mean "vllm"'),
        (Overrides(engines=[""]), "^--engines: this cannot be empty"),
        (Overrides(tensor_parallel=0), "^--tp: .*at least 1"),
        (Overrides(prompts=[""]), "^--prompt: .*cannot be empty"),
        (Overrides(args=["x=1"]), "^--arg: expected ENGINE.KEY=VALUE"),
        (Overrides(engines=["vllm"], args=["sglang.x=1"]), '^--arg: "sglang" is not among the engines'),
    ],
)
def test_bad_flags(overrides, message):
    with pytest.raises(BadUsage, match=message):
        load_targets(["a/b"], overrides)


def test_the_defaults_are_never_a_case():
    write({"difftest.yaml": "model: a/b", "a.yaml": "layers: 1"})
    assert [case.name for case in load_targets(["a.yaml", "difftest.yaml"])] == ["a"]
    with pytest.raises(BadUsage, match="only holds defaults"):
        load_targets(["difftest.yaml"])
