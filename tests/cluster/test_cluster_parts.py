import os
import sys

import pytest
from typer.testing import CliRunner

from difftest.case import Case, Requires, Setup, load_case
from difftest.cli.app import app
from difftest.cluster import local_files, transfer
from difftest.cluster.capacity import Capacity, need_of
from difftest.errors import BadUsage, CouldNotTest
from difftest.findings import Verdict

CPUS, GPUS = [Capacity(0, 0), Capacity(16, 0)], [Capacity(8, 0), Capacity(64, 8), Capacity(8, 2)]
PIPED = (Setup(name="vllm", engine="vllm", args={"pipeline_parallel_size": 2}),)


@pytest.mark.parametrize(
    ("keys", "nodes", "need"),
    [
        ({}, CPUS, Capacity(4, 0)),
        ({"tensor_parallel": 2}, CPUS, Capacity(4, 0)),
        ({"requires": Requires(gpus=1)}, CPUS, Verdict.SKIPPED),
        ({}, [Capacity(0, 8)], Verdict.ERROR),
        ({}, GPUS, Capacity(4, 1)),
        ({"tensor_parallel": 2, "engines": PIPED}, GPUS, Capacity(32, 4)),
        ({"requires": Requires(gpus=9)}, GPUS, Verdict.SKIPPED),
        ({"tensor_parallel": 16}, GPUS, Verdict.ERROR),
    ],
)
def test_requested_cpus_and_gpus(keys, nodes, need):
    case = Case(name="q", model="a/b", **keys)
    found = need_of(case, nodes, require_gpu=False)
    assert getattr(found, "verdict", found) == need
    assert not isinstance(found, Capacity) or found.fits(nodes)
    assert need_of(case, CPUS, require_gpu=True).verdict is Verdict.ERROR


def test_every_local_file_of_a_case_arrives(tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "PIECE_BYTES", 4)
    home, store = tmp_path / "my project", tmp_path / "store"
    names = ["m/config.json", "m/sub/code.py", "original/config.json", "fix.py", "cat.png", "a-1.whl", "b-1.whl"]
    for name in names:
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(f"the content of {name}")
    (home / "q.yaml").write_text(
        "model: ./m\nreference: {model: ./original}\ninputs: [{name: a, prompt: b, images: cat.png}]\n"
        "engines: {vllm: {patch: fix.py:apply, packages: [./a-1.whl, b @ ./b-1.whl, c==1]}}"
    )
    case = load_case(home / "q.yaml").map_setups(local_files.with_file_urls)
    sent = [transfer.pack(path, bytes) for path in case.files]
    assert max(len(piece) for bundle in sent for pieces in bundle.pieces.values() for piece in pieces) == 4
    here = {bundle.origin: transfer.unpack(bundle, store, bytes) for bundle in sent}
    arrived = {file.read_text() for file in store.rglob("*") if file.is_file()}
    assert arrived == {f"the content of {name}" for name in names}
    there = case.map_files(here.__getitem__)
    assert "project" not in there.model_dump_json(exclude={"source"})
    wheels = [here[home / name].as_uri() for name in ("a-1.whl", "b-1.whl")]
    assert there.engines[0].packages == (wheels[0], f"b @ {wheels[1]}", "c==1")


def test_a_node_keeps_only_complete_current_and_recently_used_bundles(tmp_path):
    def broken(piece):
        raise OSError(28, "No space left on device")

    file, store = tmp_path / "fix.py", tmp_path / "store"
    file.write_text("old")
    with pytest.raises(CouldNotTest, match="No space left"):
        transfer.unpack(transfer.pack(file, bytes), store, broken)
    old = transfer.unpack(transfer.pack(file, bytes), store, bytes)
    assert transfer.unpack(transfer.pack(file, bytes), store, broken).read_text() == "old"
    file.write_text("new")
    new = transfer.unpack(transfer.pack(file, bytes), store, bytes)
    os.utime(old.parent, (0, 0))
    transfer.sweep(store)
    assert (list(store.iterdir()), new.read_text()) == ([new.parent], "new")


def test_oversized_checkpoints_and_package_folders_are_refused(tmp_path):
    with (tmp_path / "model.safetensors").open("wb") as sparse:
        sparse.truncate(65 * 2**30)
    with pytest.raises(CouldNotTest, match="holds 65 GiB"):
        transfer.pack(tmp_path, bytes)
    (tmp_path / "model.safetensors").unlink()
    case = Case(name="q", model="a/b", engines=(Setup(name="vllm", engine="vllm", packages=(str(tmp_path),)),))
    with pytest.raises(CouldNotTest, match="Build a wheel"):
        case.map_setups(local_files.with_file_urls)


def test_a_bad_address_or_no_ray(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "ray", None)
    for address in ("", "local", "127.0.0.1", "127.0.0.1:99999", "http://127.0.0.1:8265"):
        assert isinstance(CliRunner().invoke(app, ["run", "a/b", "--ray", address]).exception, BadUsage)
    with pytest.raises(CouldNotTest, match=r"pip install .*'ray>=2.49'$"):
        CliRunner().invoke(app, ["run", "a/b", "--ray", "127.0.0.1:6379"], catch_exceptions=False)
    assert not list(tmp_path.iterdir())
