"""The ledger as a file: what users save, what a hunt adds, and merging."""

import json

import pytest
from typer.testing import CliRunner

from difftest.case import load_case
from difftest.cli.app import app
from difftest.cli.hunt import seconds_of
from difftest.errors import BadUsage
from difftest.hunt import ledger, page
from difftest.hunt.book import Book
from difftest.hunt.ledger import Architecture, Bug
from difftest.hunt.work import Hit, Outcome

SMALLEST = {
    "format": 1,
    "architectures": [{"type": "mistral", "engine": "sglang", "verdict": "match", "variations": 31, "reason": None}],
    "findings": [
        {"id": "a", "engine": "sglang", "types": ["mistral"], "config": {"sliding_window": 8}, "silent": True}
        | {"confirmed": True, "at_fault": "engine", "location": "model.layers.0.self_attn", "source": "llama.py:190"}
        | {"first_seen": "1.0.1", "last_seen": "1.0.1", "case": "cases/a.yaml"}
    ],
}
CASE = {"model": {"tiny": "phi3", "config": {"sliding_window": 8}}, "engines": ["sglang"], "dtype": "float32"}


def bug(**keys):
    return Bug.model_validate(SMALLEST["findings"][0] | keys)


def outcome(*bugs, case=CASE, **more):
    return Outcome(hits=[Hit(bug=one, case=case) for one in bugs], **more)


@pytest.fixture
def path(tmp_path):
    (file := tmp_path / "ledger.json").write_text(json.dumps(SMALLEST))
    return file


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_smallest_ledger_opens_and_keeps_what_a_user_added(path, encoding):
    noted = SMALLEST | {"owner": "é", "findings": [SMALLEST["findings"][0] | {"upstream": 123}]}
    path.write_bytes(json.dumps(noted, indent=4, ensure_ascii=False).replace("\n", "\r\n").encode(encoding))
    Book(path).add(Outcome(), {})
    written = json.loads(path.read_text())
    assert written["owner"] == "é"
    assert noted["findings"][0].items() <= written["findings"][0].items()
    assert sum('"mistral"' in line for line in path.read_text().splitlines()) == 2


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ('{"format": 1,\n<<<<<<< HEAD\n', r"ledger.json:2: not valid JSON"),
        ('{"format": 2, "findings": []}', "format 2. Upgrade difftest"),
        ('{"format": 1, "cases": []}', "is not a ledger"),
        ("[]", "is not a ledger"),
        ('{"format": 1, "findings": [{"id": "a"}]}', r"findings\.0\.engine: Field required"),
    ],
)
def test_another_file_is_refused_and_left_alone(path, text, says):
    path.write_text(text)
    with pytest.raises(BadUsage, match=says):
        Book(path)
    assert path.read_text() == text


def test_a_known_bug_gains_the_type_and_is_not_new(path):
    book = Book(path)
    book.add(outcome(bug(types=["phi3"]), bug(id="b", silent=False)), {"sglang": "1.0.1"})
    assert [(found.id, found.types) for found in ledger.read(path).findings] == [
        ("a", ["mistral", "phi3"]),
        ("b", ["mistral"]),
    ]
    assert book.new == ["b"]
    assert load_case(path.parent / book.ledger.bug("b").case).model.config == {"sliding_window": 8}
    assert "sliding_window: 8" in (path.parent / book.ledger.bug("b").report).read_text()


def test_a_fixed_bug_that_returns_is_new_and_keeps_its_history(path):
    book = Book(path)
    with book.changing() as current:
        current.findings[0].cause = "It never reads the key."
    book.add(Outcome(rechecked={"a": False}), {"sglang": "1.1"})
    assert (book.fixed, book.ledger.bug("a").fixed_in, book.ledger.bug("a").last_seen) == (["a"], "1.1", "1.0.1")
    (later := Book(path)).add(outcome(bug(first_seen="1.2", last_seen="1.2")), {"sglang": "1.2"})
    again = later.ledger.bug("a")
    assert (later.new, again.fixed_in, again.first_seen, again.last_seen) == (["a"], None, "1.0.1", "1.2")
    assert again.cause == "It never reads the key."


def test_two_hunts_on_one_file_lose_nothing(path):
    first, second = Book(path), Book(path)
    first.add(outcome(bug(id="b")), {"sglang": "1.0.1"})
    second.add(outcome(bug(id="c")), {"sglang": "1.0.1"})
    assert [found.id for found in ledger.read(path).findings] == ["a", "b", "c"]


def test_findings_are_ranked():
    ranked = [
        bug(id="default", default=True),
        bug(id="one-key"),
        bug(id="also-an-argument", args={"page_size": 16}),
        bug(id="loud", silent=False, default=True),
        bug(id="of-transformers", at_fault="reference"),
        bug(id="fixed", fixed_in="2"),
    ]
    assert sorted(ranked[3:] + ranked[:3][::-1], key=lambda one: one.rank) == ranked


def test_merging_takes_each_shards_progress_and_files(path, tmp_path):
    (shard := tmp_path / "shard" / "ledger.json").parent.mkdir()
    shard.write_text(path.read_text())
    row = Architecture(type="mistral", engine="sglang", verdict="diverged", version="1.1", stage=1)
    Book(shard).add(outcome(bug(id="b"), rows=[row], rechecked={"a": False}), {"sglang": "1.1"})
    (stale := tmp_path / "stale.json").write_text(path.read_text())
    flags = ["hunt", "--ledger", str(path), "--merge", str(shard), "--merge", str(stale), "--out", str(tmp_path / "o")]
    ran = CliRunner().invoke(app, flags)
    assert (ran.exit_code, "New: b " in ran.output, "Fixed: a " in ran.output) == (1, True, True)
    assert ledger.read(path).architectures == [row]
    assert (tmp_path / "cases/b.yaml").read_text() == (shard.parent / "cases/b.yaml").read_text()
    assert CliRunner().invoke(app, flags).exit_code == 0


@pytest.mark.parametrize(("fixed_in", "seen"), [("1.1", "1.1"), ("1.1rc1", "1.1"), ("1.1+aaaa", "1.1+bbbb")])
def test_merging_reopens_a_bug_that_a_shard_saw_again(path, tmp_path, fixed_in, seen):
    Book(path).add(Outcome(rechecked={"a": False}), {"sglang": fixed_in})
    (shard := tmp_path / "shard.json").write_text(path.read_text())
    Book(shard).add(outcome(bug(last_seen=seen)), {"sglang": seen})
    (book := Book(path)).merge(shard)
    assert (book.new, book.ledger.bug("a").last_seen) == (["a"], seen)


def test_an_empty_file_is_not_merged(path, tmp_path):
    (tmp_path / "empty.json").touch()
    with pytest.raises(BadUsage, match="missing or empty"):
        Book(path).merge(tmp_path / "empty.json")


def test_the_page_shows_text_as_text(path):
    found = ledger.read(path)
    found.findings[0].message = found.architectures[0].reason = "<script>alert(1)</script>"
    html = page.page(found)
    assert "<script" not in html
    assert html.count("&lt;script&gt;") == 2


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("30m", 1800), ("1h30m", 5400), ("1.5H", 5400), ("5 min", 300)]
)
def test_a_budget_is_read(text, seconds):
    assert seconds_of(text) == seconds


@pytest.mark.parametrize("text", ["30", "", "0m", "-5m", "1d", "soon"])
def test_a_budget_needs_a_unit(text):
    with pytest.raises(BadUsage, match="such as 90s"):
        seconds_of(text)
