import os
import time
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

from difftest.cli.app import app
from difftest.errors import BadUsage
from difftest.judge import saved
from difftest.runner.store import Entry, Key, Store
from difftest.runner.store.fingerprint import Fingerprint
from difftest.trace import records
from difftest.trace.capture import Inventory

CAPTURE = Path(__file__).parents[2] / "formats/1/capture"


def key(name, *files):
    covered = Fingerprint()
    covered.add(name)
    for file in files:
        covered.add_file(file)
    return Key(covered, time.time_ns())


@pytest.fixture(scope="module")
def entry():
    (trace,) = saved.load(CAPTURE)[0].traces.values()
    return Entry(evidence=trace.evidence, checked=3, gaps=[])


def test_a_trace_is_read_back_unchanged_and_only_under_its_key(entry):
    assert Store().put(key("one"), entry) is None
    assert records.dumps(Store().get(key("one"))) == records.dumps(entry)
    assert Store().get(key("two")) is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda d: d[:99] + b"\0\0" + d[101:],
    ],
)
def test_a_damaged_file_is_a_miss(entry, damage):
    store = Store()
    store.put(key("one"), entry)
    (file,) = store.folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert store.get(key("one")) is None


def test_a_file_under_another_keys_name_is_a_miss(entry):
    store = Store()
    store.put(key("one"), entry)
    next(store.folder.iterdir()).rename(store.folder / f"{key('two').digest}.json.gz")
    assert store.get(key("two")) is None


def test_an_incomplete_key_is_neither_stored_nor_found(entry):
    store, partial_key = Store(), key("one")
    partial_key.covered.incomplete = "it cannot see"
    assert (store.put(partial_key, entry), store.sizes()) == ("it cannot see", [])
    store.put(key("one"), entry)
    assert store.get(partial_key) is None


def test_a_trace_that_lacks_its_reference_or_its_default_loader_is_not_stored(entry):
    lacking = {
        "transformers did not run": {"plan": replace(entry.evidence.plan, reference=None)},
        "default loader": {"inventories": [Inventory()], "usual_inventories": []},
    }
    for reason, parts in lacking.items():
        assert reason in Store().put(key("one"), replace(entry, evidence=replace(entry.evidence, **parts)))
    assert Store().sizes() == []


def test_nothing_is_stored_if_a_file_was_edited_during_the_run_and_put_back(entry, tmp_path):
    (file := tmp_path / "model.py").write_text("sound")
    before = key("one", file)
    file.write_text("other")
    file.write_text("sound")
    assert Store().put(before, entry) == f"{file} changed during the run"
    assert Store().get(key("one", file)) is None


def test_the_least_recently_used_are_evicted_first(entry, monkeypatch):
    store = Store()
    for age, name in enumerate(("newer", "older"), 1):
        store.put(key(name), entry)
        os.utime(store.folder / f"{key(name).digest}.json.gz", (0, time.time() - 100 * age))
    assert store.get(key("older"))
    monkeypatch.setenv("DIFFTEST_STORE_GB", f"{2.5 * max(store.sizes()) / 1e9:.9f}")
    Store().put(key("third"), entry)
    assert [name for name in ("newer", "older", "third") if store.get(key(name))] == ["older", "third"]

    monkeypatch.setenv("DIFFTEST_STORE_GB", "0")
    assert "larger than DIFFTEST_STORE_GB" in Store().put(key("fourth"), entry)
    assert store.sizes() == []
    monkeypatch.setenv("DIFFTEST_STORE_GB", "2 GB")
    with pytest.raises(BadUsage, match="Give a number of gigabytes"):
        Store()


def test_a_full_disk_loses_only_the_entry(entry):
    store, name = Store(), f"{key('one').digest}.json.gz"
    (store.folder / f".{name}.{os.getpid()}.partial").symlink_to("/dev/full")
    assert "No space left on device" in store.put(key("one"), entry)
    assert list(store.folder.iterdir()) == []


def test_clearing_removes_traces_and_nothing_else(entry):
    store = Store()
    store.put(key("one"), entry)
    (store.folder / "notes.json.gz").write_text("the user's")
    assert "1 trace," in CliRunner().invoke(app, ["cache"]).output
    assert CliRunner().invoke(app, ["cache", "clear"]).output.startswith("Removed 1 trace,")
    assert [path.name for path in store.folder.iterdir()] == ["notes.json.gz"]
