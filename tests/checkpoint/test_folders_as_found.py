"""Folders that are not a checkpoint, or that hold more or less than one."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from difftest.case import load_case, load_targets
from difftest.checkpoint.check import check
from difftest.checkpoint.files import fetch, read_config
from difftest.checkpoint.truncate import first_layers
from difftest.cli.app import app
from difftest.errors import BadUsage
from tests.support.editing import assert_clean, only_finding, shard

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def doubled(folder):
    return {name: tensor * 2 for name, tensor in load_file(folder / "model.safetensors").items()}


def test_an_old_copy_of_the_weights_is_an_error(make, tmp_path):
    folder = make("llama")
    save_file(doubled(folder), folder / "model_old.safetensors")
    for each in (folder, first_layers(folder, 1, tmp_path / "cut")):
        finding = only_finding(each)
        assert (finding.code, finding.severity, finding.file) == ("competing-weights", "error", "model_old.safetensors")
        assert re.match(r"transformers reads model\.safetensors\. .*: model\.safetensors, model_old", finding.message)


@pytest.mark.parametrize("with_index", [True, False])
def test_stale_shards_are_an_error(make, tmp_path, with_index):
    folder = make("llama")
    newer = doubled(folder)
    shard(folder, lambda name: 1 + (".1." in name))
    save_file(newer, folder / "model.safetensors")
    if not with_index:
        (folder / "model.safetensors.index.json").unlink()
    for each in (folder, first_layers(folder, 1, tmp_path / "cut")):
        finding = only_finding(each)
        assert (finding.code, finding.severity) == ("competing-weights", "error")
        assert "model-00001.safetensors" in finding.message


def test_other_files_that_change_no_weight_are_not_errors(make):
    folder = make("llama")
    save_file({"w": torch.ones(1)}, folder / "consolidated.safetensors")
    (folder / "pytorch_model.bin").write_bytes(POINTER)
    (folder / "README.md").symlink_to("nowhere")
    assert_clean(folder)
    shutil.copy(folder / "model.safetensors", folder / "model copy.safetensors")
    save_file({"value_head": torch.ones(1)}, folder / "value_head.safetensors")
    assert only_finding(folder).severity == "warning"
    shard(folder, lambda name: 1)  # an index tells every loader what to read
    assert_clean(folder)


def pickled(folder, **options):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin", **options)
    (folder / "model.safetensors").unlink()
    return folder / "pytorch_model.bin"


@pytest.mark.parametrize("zipped", [True, False])
def test_a_damaged_pickle_is_an_error(make, zipped):
    folder = make("llama")
    file = pickled(folder, _use_new_zipfile_serialization=zipped)
    assert check(str(folder)).findings == []
    whole = file.read_bytes()
    damage = {POINTER: "lfs-pointer", b"<html>404: this page was not found</html>": "damaged-file"}
    for content, code in (damage | dict.fromkeys([whole[:-100], whole[:200], b""], "truncated-file")).items():
        file.write_bytes(content)
        finding = only_finding(folder)
        assert (finding.code, finding.severity, finding.file) == (code, "error", "pytorch_model.bin")


def test_pickles_that_are_missing_or_left_over(make):
    folder = make("llama")
    shutil.copy(pickled(folder), folder / "pytorch_model-1.bin")
    assert only_finding(folder).code == "competing-weights"
    (folder / "pytorch_model.bin").unlink()
    shards = {"a": "pytorch_model-1.bin", "b": "pytorch_model-2.bin"}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    assert (only_finding(folder).code, only_finding(folder).file) == ("missing-shard", "pytorch_model-2.bin")


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_link_to_nothing_is_named(make, file):
    folder = make("llama")
    (folder / file).unlink()
    (folder / file).symlink_to("../../blobs/abc")
    finding = only_finding(folder)
    assert (finding.code, finding.file) == ("dangling-link", file)
    assert "../../blobs/abc, which does not exist" in finding.message
    if file == "config.json":
        with pytest.raises(BadUsage, match=r"is a link to \.\./\.\./blobs/abc.*cp -rL"):
            read_config(folder)


def test_brackets_in_the_path_are_named(make, tmp_path):
    (tmp_path / "run[2]").mkdir()
    folder = make("llama").rename(tmp_path / "run[2]/model")
    assert (only_finding(folder).code, only_finding(folder).severity) == ("path-is-a-pattern", "error")
    assert_clean(folder.rename(tmp_path / "a [lone bracket"))


@pytest.mark.parametrize(
    ("files", "given", "advice"),
    [
        (
            [
                *(f"out/checkpoint-{step}/{name}.json" for step in (90, 100) for name in ("config", "trainer_state")),
                "out/wandb/config.yaml",
            ],
            "out",
            r"trainer's output folder\. .* the last: \S+/out/checkpoint-100$",
        ),
        (["out/final/config.json"], "out", r"the folder above a checkpoint\. .* \S+/out/final$"),
        (
            ["models--org--name/snapshots/abc/config.json", "models--org--name/snapshots/def/config.json"],
            "models--org--name",
            r"in the hub cache\. Give its hub id, org/name, or its snapshot: \S+/snapshots/abc$",
        ),
        (["cache/hub/models--org--name/refs/main"], "cache", r"It is the hub cache\. .* such as org/name"),
        (["out/q4.gguf"], "out", r"GGUF \(q4\.gguf\)\. difftest does not read GGUF\. Give the transformers checkpoint"),
        (["q4.gguf"], "q4.gguf", r"It is a GGUF file\. difftest does not read GGUF"),
        ([], "link", r"It is a link to gone, which does not exist"),
    ],
)
def test_what_is_not_a_checkpoint_is_named_with_the_next_step(tmp_path, files, given, advice):
    for file in (*files, "models--org--name/refs/main"):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text("abc")
    (tmp_path / "link").symlink_to("gone")
    (tmp_path / "case.yaml").write_text(f"model: ./{given}")
    for command in (check, lambda path: load_targets([path]), lambda _: fetch(load_case(tmp_path / "case.yaml").model)):
        with pytest.raises(BadUsage, match=advice):
            command(str(tmp_path / given))


def test_a_config_without_weights_points_to_where_they_are(make):
    folder = make("llama")
    shutil.copytree(folder, folder / "checkpoint-5")
    (folder / "model.safetensors").unlink()
    assert only_finding(folder).message.endswith(f"the last: {folder / 'checkpoint-5'}")


def test_a_damaged_file_that_only_the_engines_read_is_an_error(make):
    folder = make("llama")
    (folder / "model_old.safetensors").write_bytes(POINTER)
    finding = only_finding(folder)
    assert (finding.code, finding.severity) == ("competing-weights", "error")
    assert "model_old.safetensors is a Git LFS pointer" in finding.message


def test_pickles_under_other_names(make):
    folder = make("llama")
    shutil.copy(pickled(folder), folder / "model_old.bin")
    (folder / "training_args.bin").touch()
    assert "pytorch_model.bin. vLLM and SGLang also read model_old.bin." in only_finding(folder).message
    (folder / "pytorch_model.bin").rename(folder / "pytorch_model-00001-of-00001.bin")
    assert (only_finding(folder).code, only_finding(folder).severity) == ("missing-index", "error")


def test_the_json_of_check_holds_no_command_to_a_ci_runner(make):
    folder = make("llama")
    (folder / "###[error]a.safetensors").write_bytes(POINTER)
    printed = CliRunner().invoke(app, ["check", str(folder), "--json"]).stdout
    assert "##[" not in printed
    assert json.loads(printed)["findings"][0]["file"] == "###[error]a.safetensors"
