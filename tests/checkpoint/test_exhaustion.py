"""Running out of memory or disk gives "could not test": never bad usage, a finding or a pass."""

import errno
import os
import pkgutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError

from difftest.checkpoint.check import check
from difftest.checkpoint.files import fetch
from difftest.checkpoint.tiny import build, shrink
from difftest.cli import main
from difftest.errors import BadUsage, CouldNotTest, exhaustion_in
from tests.support.editing import edited

OUT_OF = "^Out of memory or disk: "


def no_memory(*arguments, **options):
    raise MemoryError


def no_memory_for_torch(*arguments, **options):
    torch.empty(1 << 60, dtype=torch.uint8)


def no_memory_wrapped(*arguments, **options):
    raise ImportError("Could not import module 'LlamaForCausalLM'.") from MemoryError()


def no_memory_to_read(*arguments, **options):
    raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))


def no_disk(*arguments, **options):
    Path("/dev/full").write_bytes(b"weights")


def no_disk_for_safetensors(*arguments, **options):
    raise SafetensorError("Error while serializing: I/O error: No space left on device (os error 28)")


def no_disk_for_tokenizers(*arguments, **options):
    raise Exception("No space left on device (os error 28)")


@pytest.mark.parametrize(
    "fail",
    [no_memory, no_memory_for_torch, no_memory_wrapped, no_disk, no_disk_for_safetensors, no_disk_for_tokenizers],
)
def test_building_a_tiny_model(tmp_path, monkeypatch, fail):
    monkeypatch.setattr("difftest.checkpoint.tiny.from_model_type.reseed", fail)
    with pytest.raises(CouldNotTest, match=r"(?i)out of memory|no space left"):
        build("llama", {"num_hidden_layers": 1}, tmp_path)


@pytest.mark.parametrize(
    ("where", "fail"),
    [
        ("difftest.checkpoint.matching.meta_model.on_meta", no_memory),
        ("difftest.checkpoint.matching.meta_model.on_meta", no_memory_for_torch),
        ("difftest.checkpoint.matching.meta_model.on_meta", no_memory_wrapped),
        ("difftest.checkpoint.check.template.templates", no_memory),
        ("difftest.checkpoint.safetensors_file._entries", no_memory_to_read),
        ("transformers.core_model_loading.revert_weight_conversion", no_memory),
        ("jinja2.Template.render", no_memory),
        ("pathlib.Path.read_text", no_memory_to_read),
    ],
)
def test_checking_a_valid_checkpoint(make, monkeypatch, where, fail):
    folder = make("llama")
    assert check(str(folder)).exit_code == 0
    owner, _, name = where.rpartition(".")
    with monkeypatch.context() as patched, pytest.raises(CouldNotTest, match=OUT_OF):
        patched.setattr(pkgutil.resolve_name(owner), name, fail)
        check(str(folder))


def test_fusing_experts(make, monkeypatch):
    folder = make("mixtral")
    monkeypatch.setattr("transformers.core_model_loading.WeightConverter.convert", no_memory)
    with pytest.raises(CouldNotTest, match=OUT_OF):
        check(str(folder))


def test_looking_for_the_setting_at_fault(make, monkeypatch):
    folder = make("llama")
    with edited(folder, "config.json") as config:
        config["intermediate_size"] *= 2
    monkeypatch.setattr("difftest.checkpoint.matching.explain.compare", no_memory)
    with pytest.raises(CouldNotTest, match=OUT_OF):
        check(str(folder))


@pytest.mark.parametrize(
    ("where", "fail"),
    [
        ("original.build_meta_model", no_memory),
        ("original.Original.model_for", no_memory),
        ("from_checkpoint.save_file", no_disk_for_safetensors),
    ],
)
def test_a_failed_shrink_can_be_retried(make, tmp_path, monkeypatch, where, fail):
    folder, out = make("llama"), tmp_path / "small"
    (folder / "templates").mkdir()
    (folder / "templates/tools.jinja").write_text("{{ messages }}")
    with monkeypatch.context() as patched, pytest.raises(CouldNotTest, match=r"Out of memory|No space left"):
        patched.setattr(f"difftest.checkpoint.tiny.{where}", fail)
        shrink(str(folder), out)
    shrink(str(folder), out)
    assert check(str(out)).exit_code == 0


def test_a_download_onto_a_full_disk_does_not_blame_the_hub(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.model_info", no_disk)
    with pytest.raises(CouldNotTest, match=f"{OUT_OF}.*No space left"):
        fetch("owner/model")


def test_the_command_reports_exhaustion_that_no_handler_caught(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("difftest.checkpoint.contents.listing", no_memory)
    monkeypatch.setattr(sys, "argv", ["difftest", "check", str(tmp_path)])
    monkeypatch.setattr(signal, "signal", lambda number, handler: None)
    with pytest.raises(SystemExit) as ended:
        main()
    assert ended.value.code == 3
    assert capsys.readouterr().err == "Out of memory or disk: MemoryError. Free some, and run it again.\n"


def test_other_errors_are_not_exhaustion():
    circular = ValueError("hidden_size must be a multiple of the heads")
    circular.__cause__ = circular
    others = (circular, BadUsage('unknown key "out of memory"'), OSError(errno.EACCES, "Denied", "out of memory"))
    assert [*map(exhaustion_in, others)] == [None, None, None]
