"""What changes a trace's key, and what does not. No engine is started."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml
from PIL import Image

from difftest.case import Case, Tiny, load_case
from difftest.environments import devices
from difftest.runner import Runner, RunOptions
from difftest.runner.reference_client import ReferenceClient
from difftest.runner.store import Keys, fingerprint, machine, source
from difftest.runner.store import key as key_module

pytestmark = pytest.mark.xdist_group("hard-links")


def edit(path, text):
    """Make an edit that is hard to detect: in place, at the same length, and with the old timestamps restored."""
    before = path.stat()
    assert len(text) == before.st_size
    path.write_text(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    with Runner(tmp_path_factory.mktemp("keys")) as runner:
        yield runner.resources, Keys(runner.resources)


@pytest.fixture
def key(keys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("model/config.json", "model/model.safetensors", "model/more/chat.jinja", "original/config.json"):
        write(tmp_path / name, "{}")
    for name in ("fix.py", "ref.py"):
        write(tmp_path / name, "def apply(model): return 1")
    for name in ("template.jinja", "tuned/kernel.json", "delta.safetensors", "preload.so"):
        write(tmp_path / name, "{}")
    Image.new("RGB", (4, 4)).save(tmp_path / "harbour.png")
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", str(tmp_path / "tuned"))
    monkeypatch.setenv("SOME_LIBRARIES", f"/nowhere:{tmp_path / 'preload.so'}")

    def of(setup=None, *, served=False, name="case", others=None, runner=keys[1], **changed):
        engine = {"engine": "hf", "patch": "fix.py:apply", "args": {"chat": {"file": "template.jinja"}}} | (setup or {})
        content = {
            "model": "./model",
            "engines": {"mine": engine, **(others or {})},
            "reference": {"engine": "hf", "model": "./original", "patch": "ref.py:apply"},
            "inputs": [{"prompt": "Hello", "images": ["harbour.png"]}],
        }
        case = load_case(write(tmp_path / f"{name}.yaml", yaml.safe_dump(content | changed, sort_keys=False)))
        reference = ReferenceClient(keys[0], case, case.dtypes[0])
        reference.locate()
        return runner.of(reference, case.engines, RunOptions(served=served))[0]

    return of


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": "float16"},
        {"layers": 1},
        {"decode_steps": 2},
        {"paths": []},
        {"modalities": ["text"]},
        {"tensor_parallel": 2},
        {"trust_remote_code": True},
        {"timeout": 5},
        {"inputs": [{"prompt": "Hello!", "images": ["harbour.png"]}]},
        {"reference": {"engine": "hf"}},
        {"served": True},
        {"setup": {"args": {"attn_implementation": "eager"}}},
        {"setup": {"env": {"ANYTHING": "1"}}},
        {"setup": {"patch": "ref.py:apply"}},
        {"others": {"short": {"engine": "hf", "args": {"max_model_len": 64}}}},
    ],
    ids=str,
)
def test_what_the_case_asks_for_counts(key, change):
    assert key().covered.incomplete is None
    assert key().digest == key().digest != key(**change).digest


@pytest.mark.parametrize(
    "change",
    [
        {"name": "renamed"},
        {"tags": ["nightly"]},
        {"tolerance": {"kl": 0.1}},
        {"expect": [{"engine": "mine", "stage": "weights"}]},
        {"others": {"another": {"engine": "hf", "args": {"attn_implementation": "eager"}}}},
    ],
    ids=str,
)
def test_what_only_the_judge_or_another_engine_uses_does_not_count(key, change):
    assert key().digest == key(**change).digest


@pytest.mark.parametrize("read_up_to", [1 << 20, 0], ids=["small", "large"])
@pytest.mark.parametrize(
    "name",
    [
        *("model/config.json", "model/model.safetensors", "model/more/chat.jinja", "original/config.json"),
        *("fix.py", "ref.py", "delta.safetensors", "template.jinja", "tuned/kernel.json", "preload.so"),
    ],
)
def test_an_edit_to_any_file_counts(key, tmp_path, monkeypatch, name, read_up_to):
    monkeypatch.setattr(fingerprint, "READ_UP_TO", read_up_to)
    before, text = key(), (tmp_path / name).read_text()
    assert before.covered.changed() is None
    edit(tmp_path / name, text.replace("1", "2").replace("{}", "[]"))
    assert key().digest != before.digest
    edit(tmp_path / name, text)
    assert Path(before.covered.changed()).absolute() == tmp_path / name
    assert (key().digest == before.digest) is bool(read_up_to)


def test_an_image_and_a_new_file_count_but_reports_do_not(key, tmp_path):
    digests = [key().digest]
    write(tmp_path / "model/reports/today/report.json")
    assert key().digest == digests[0]
    Image.new("RGB", (4, 4), "red").save(tmp_path / "harbour.png")
    digests.append(key().digest)
    write(tmp_path / "model/tokenizer.json")
    assert len({*digests, key().digest}) == 3


def test_variables_count_unless_known_to_be_irrelevant(key, monkeypatch):
    before = key().digest
    monkeypatch.setenv("GITHUB_RUN_ID", "12345")
    assert key().digest == before
    monkeypatch.setenv("MY_PLUGINS_SWITCH", "1")
    assert key().digest != before


def test_the_hardware_counts(key, monkeypatch):
    digests = {key().digest}
    monkeypatch.setattr(machine, "_system", lambda: ["another processor"])
    digests.add(key().digest)
    monkeypatch.setattr(devices, "visible_gpus", lambda env: ["GPU-1"])
    digests.add(key().digest)
    monkeypatch.setattr(machine, "_gpu_models", lambda: "GPU-1, a newer driver")
    assert len({*digests, key().digest}) == 4


def test_a_compiler_counts(key, tmp_path, monkeypatch):
    write(tmp_path / "tools/nvcc", "one").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "tools"), prepend=os.pathsep)
    before = key().digest
    edit(tmp_path / "tools/nvcc", "two")
    assert key().digest != before


def test_a_case_key_added_in_future_counts(keys, tmp_path):
    class Later(Case):
        novelty: int

    def digest(novelty):
        case = Later(name="case", model=Tiny(tiny="llama"), novelty=novelty)
        return keys[1].of(ReferenceClient(keys[0], case, None), [case.reference], RunOptions())[0].digest

    assert digest(1) == digest(1) != digest(2)


def test_the_folder_that_a_patch_runs_in_counts(key, tmp_path, monkeypatch):
    plain = {"args": {}}
    before = key(plain).digest
    monkeypatch.chdir(tmp_path / "tuned")
    assert key(plain).digest != before


@pytest.mark.parametrize("text", ["a.json,{0}", "{0}:Class", "--file={0}", '{{"file": "{0}"}}', "{0.parent},/no/where"])
@pytest.mark.parametrize("place", ["args", "env"])
def test_a_path_inside_a_text_counts(key, tmp_path, place, text):
    file = write(tmp_path / "far/away.json", "one")
    setup = {place: {"SETTING": text.format(file)}}
    before = key(setup).digest
    edit(file, "two")
    assert key(setup).digest != before


@pytest.mark.parametrize(
    ("name", "content", "target"),
    [
        ("model.safetensors.index.json", '{"weight_map": {"w": "../far/w.safetensors"}}', "far/w.safetensors"),
        ("model.safetensors.index.json", '{"weight_map": {"w": ".kept/w.safetensors"}}', "model/.kept/w.safetensors"),
        ("tokenizer_config.json", '{"tokenizer_file": "ROOT/far/tokenizer.json"}', "far/tokenizer.json"),
        ("config.json", '{"vision_tower": "../far"}', "far/model.safetensors"),
    ],
)
def test_what_a_checkpoint_points_at_counts(key, tmp_path, name, content, target):
    write(tmp_path / "model" / name, content.replace("ROOT", str(tmp_path)))
    write(tmp_path / target, "one")
    before = key().digest
    edit(tmp_path / target, "two")
    assert key().digest != before


def test_large_files_with_one_stamp_differ_by_their_content(key, tmp_path, monkeypatch):
    """This happens when two reproducibly built images are mounted at the same path in turn."""
    weights, real = str(tmp_path / "model/model.safetensors"), fingerprint.stamp
    fixed = real(weights)
    monkeypatch.setattr(fingerprint, "READ_UP_TO", 0)
    monkeypatch.setattr(fingerprint, "stamp", lambda path: fixed if path == weights else real(path))
    before = key().digest
    edit(Path(weights), "[]")
    assert key().digest != before


def test_difftests_own_code_counts(keys, key, tmp_path, monkeypatch):
    module = write(tmp_path / "difftest/engines/probe.py", "one")
    monkeypatch.setattr(key_module.difftest, "__file__", str(tmp_path / "difftest/__init__.py"))
    before = key(runner=Keys(keys[0]))
    edit(module, "two")
    assert key(runner=Keys(keys[0])).digest != before.digest
    assert "own code has changed since it was imported" in before.covered.incomplete


@pytest.mark.parametrize(
    "args", [{"tokenizer": "gpt2"}, {"speculative_config": {"model": "a/b"}}, {"extra": {"uri": "s3://bucket/weights"}}]
)
def test_remote_files_in_args_make_the_key_incomplete(key, args):
    assert "not on this disk" in key({"args": args}).covered.incomplete


def test_code_from_another_repository_makes_the_key_incomplete(key, tmp_path):
    write(tmp_path / "model/config.json", '{"auto_map": {"AutoModel": "owner/other--modeling.Model"}}')
    assert "another repository" in key(trust_remote_code=True).covered.incomplete


@pytest.mark.parametrize(
    ("code", "fetches"),
    [
        ("tower = CLIPVisionModel.from_pretrained(config.tower)", True),
        ("from huggingface_hub import hf_hub_download as get", True),
        ('def load(cls, path):\n    """>>> Model.from_pretrained(path)"""\n    super().from_pretrained(path)', False),
    ],
)
def test_code_that_loads_from_elsewhere_makes_the_key_incomplete(key, tmp_path, code, fetches):
    write(tmp_path / "model/modeling.py", code)
    assert key().covered.incomplete is None
    assert ("modeling.py may load" in str(key(trust_remote_code=True).covered.incomplete)) is fetches


def test_the_key_covers_the_files_of_an_adapter(key, tmp_path):
    write(tmp_path / "tuned/adapter_config.json", "{}")
    weights = write(tmp_path / "tuned/adapter_model.safetensors", "old")
    before = key(lora="tuned")

    edit(weights, "new")

    assert before.covered.incomplete is None
    assert len({key().digest, before.digest, key(lora="tuned").digest}) == 3


def test_an_adapter_makes_the_key_incomplete(key, tmp_path):
    write(tmp_path / "model/adapter_config.json", '{"base_model_name_or_path": "owner/base"}')
    assert "base model is elsewhere" in key().covered.incomplete


@pytest.fixture
def environment(tmp_path):
    """An engine that an import hook finds in a checkout, a plugin that a .pth file adds, and an installed library."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    hook = f"""
import sys, importlib.machinery
class Finder:
    def find_spec(name, path=None, target=None):
        return importlib.machinery.PathFinder.find_spec(name, ["{tmp_path}/checkout"]) if name == "engine" else None
sys.meta_path.append(Finder)
"""
    write(site / "hook.py", hook)
    write(site / "editable.pth", f"import hook\n{tmp_path / 'plugin'}\n")
    files = ("checkout/engine/__init__.py", "checkout/engine/kernels/tuned.json", "plugin/spread/out.py", "path/own.py")
    files += ("plugin/csrc/kernel.cu", "plugin/build/lib.linux-x86_64/libops.so.1", "venv/lib/libblas.so")
    for path in (*(tmp_path / name for name in files), site / "library/ops.so"):
        write(path, "one")
    (tmp_path / "site").symlink_to(site)

    def look():
        found = source.fingerprint(tmp_path / "venv/bin/python", {"PYTHONPATH": str(tmp_path / "path")}, "engine")
        assert found.incomplete is None
        return found

    return look, [*files, "site/library/ops.so"]


def test_an_edit_anywhere_that_the_interpreter_imports_from_counts(environment, tmp_path):
    look, files = environment
    digests = [look().digest]
    for name in files:
        edit(tmp_path / name, "two")
        digests.append(look().digest)
    assert len(set(digests)) == len(files) + 1


def test_byte_code_reports_and_another_environments_links_do_not_count(environment, tmp_path):
    look, _ = environment
    (tmp_path / "in-the-installers-cache").hardlink_to(tmp_path / "site/library/ops.so")
    before = look().digest
    (tmp_path / "in-another-environment").hardlink_to(tmp_path / "site/library/ops.so")
    for name in ("checkout/engine/__pycache__/a.pyc", "plugin/reports/today/report.json", "plugin/notes.txt"):
        write(tmp_path / name)
    assert look().digest == before


def test_caches_that_appear_during_a_first_run_are_no_change(environment, tmp_path):
    before = environment[0]()
    for name in ("checkout/engine/__pycache__", "site/__pycache__", "plugin/.hypothesis", "plugin/.pytest_cache"):
        write(tmp_path / name / "file")
        assert before.changed() is None, name


@pytest.mark.parametrize("folder", ["checkout/engine", "site", "plugin"])
@pytest.mark.parametrize("removed", [False, True], ids=["stays", "removed"])
def test_a_new_cache_does_not_hide_a_new_module(environment, tmp_path, folder, removed):
    before = environment[0]()
    module = write(tmp_path / folder / "new.py")
    write(tmp_path / folder / "__pycache__/new.pyc")
    if removed:
        time.sleep(0.05)
        module.unlink()
    assert Path(before.changed()) == (tmp_path / folder).resolve()


def test_a_new_cache_or_link_does_not_hide_an_edit_that_was_put_back(environment, tmp_path):
    file = tmp_path / "checkout/engine/__init__.py"
    (tmp_path / "in-the-installers-cache").hardlink_to(file)
    before = environment[0]()
    edit(file, "two")
    edit(file, "one")
    write(file.parent / "__pycache__/__init__.pyc")
    (tmp_path / "in-another-environment").hardlink_to(file)
    assert before.changed() == str(file)


def test_an_interpreter_that_does_not_answer_makes_the_key_incomplete():
    assert "could not be listed" in source.fingerprint(Path("/bin/false"), {}, "engine").incomplete
    assert "cannot locate" in source.fingerprint(Path(sys.executable), {}, "no_such_engine").incomplete
