"""A hunt's stages on the real engines, and the command from start to end."""

import json
import math
import subprocess
import sys

import pytest

from difftest.case import Setup, load_case
from difftest.hunt import trials
from difftest.hunt.book import Book
from difftest.hunt.ledger import Architecture, Bug
from difftest.hunt.pair import UNCHANGED, Pair
from difftest.hunt.perform import perform
from difftest.hunt.search import Search
from difftest.hunt.work import HuntStage, Outcome, Work

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("hunt")]  # a hunt imports the engines again, for one core


@pytest.fixture
def book(tmp_path):
    return Book(tmp_path / "ledger.json")


@pytest.fixture
def hunt(runner, book):
    """Runs the first stages of one pair, and gives its row."""

    def run_stages(model_type, engine, stages, **more):
        book.ledger.put(Architecture(type=model_type, engine=engine, verdict="error", version="1"))
        for stage in list(HuntStage)[:stages]:
            while (row := book.ledger.row(model_type, engine)).stage == stage:
                setups = {engine: Setup(name=engine, engine=engine)}
                fixed = {"cases": {}, "seed": 0, "deadline": math.inf, "bugs": book.ledger.findings}
                work = Work(model_type=model_type, stage=stage, rows=[row], setups=setups, **fixed, **more)
                book.add(perform(work, runner), {engine: "1"})
        return book.ledger.row(model_type, engine)

    return run_stages


def test_unread_keys_are_found_and_each_case_shows_its_finding(hunt, book, runner):
    row = hunt("cohere", "vllm", 2)
    assert (row.verdict, row.dtype) == ("match", "float32")
    found = {json.dumps(bug.config): bug for bug in book.ledger.findings}
    assert sorted(found) == ['{"attention_bias": true}', '{"hidden_act": "gelu"}', '{"tie_word_embeddings": false}']
    bug = found['{"hidden_act": "gelu"}']
    assert (bug.silent, bug.at_fault, bug.location) == (True, "engine", "model.layers.0.mlp")
    assert bug.source.startswith("vllm/model_executor/models/commandr.py:")
    case = load_case(book.path.parent / bug.case)
    assert len(case.inputs[0].token_ids) == 2
    assert runner.run(case, "float32").engines[0].first_divergence.location == bug.location


@pytest.mark.parametrize(
    ("model_type", "config", "silent", "base"),
    [
        ("mistral", {"sliding_window": 16}, True, {"sliding_window": None}),
        ("olmo", {"num_key_value_heads": 2}, False, {"num_key_value_heads": 4}),
    ],
)
def test_a_fault_of_the_default_config_gets_its_trigger_and_a_clean_base(hunt, book, model_type, config, silent, base):
    row = hunt(model_type, "sglang", 1)
    (bug,) = book.ledger.findings
    assert (bug.config, bug.silent, bug.default, row.config, row.is_judged) == (config, silent, True, base, True)


@pytest.mark.parametrize(
    ("tried", "name", "expected"),
    [
        ({}, "rope scaling/dynamic", "silent"),  # it leaves transformers' output as it is
        ({}, "rope scaling/longrope/factor", "silent"),  # its table is not read, so it shows in the cached keys
        ({"silent": ["rope scaling"]}, "rope scaling/longrope/factor", None),
    ],
)
def test_a_type_of_scaling_is_tried_unless_all_scaling_is_wrong(runner, tried, name, expected):
    row = Architecture(type="qwen3", engine="sglang", verdict="match", version="1", dtype="float32", tried=tried)
    fixed = {"cases": {}, "seed": 0, "deadline": math.inf, "bugs": [], "stage": HuntStage.READ_KEYS}
    work = Work(model_type="qwen3", rows=[row], setups={"sglang": Setup(name="sglang", engine="sglang")}, **fixed)
    with trials.Trials(runner.resources, "qwen3", 0) as of_type:
        pair = Pair(row, of_type, work, Outcome())
        variations = of_type.variations(pair.sample(UNCHANGED))
        Search(pair, variations).try_out(next(variation for variation in variations if variation.name == name))
    assert row.result_of(name) == expected
    found = [(hit.bug.trigger, hit.bug.source.partition(":")[0]) for hit in pair.outcome.hits]
    assert found == [(name, "sglang/srt/layers/rotary_embedding/rope_variant.py")] * (expected is not None)


def test_pixels_that_the_engine_rounds_to_float16_are_a_reason_and_no_finding(hunt, book):
    row = hunt("llava", "sglang", 1)
    assert (row.verdict, book.ledger.findings) == ("diverged", [])
    assert "within float16 rounding" in row.reason


def test_a_lack_of_the_cpu_route_is_no_finding(hunt, book):
    row = hunt("flint", "vllm", 1)
    assert (row.verdict, book.ledger.findings) == ("error", [])
    assert "cannot run on a CPU" in row.reason


@pytest.fixture
def planted(monkeypatch):
    """Gives every start of the engine a patch, with and without hooks."""

    def plant(file, source):
        file.write_text(source)
        ask, judge = trials.Launch, Pair.setup
        monkeypatch.setattr(trials, "Launch", lambda **keys: ask(**keys, patch=f"{file}:apply"))
        monkeypatch.setattr(Pair, "setup", lambda *args: judge(*args).model_copy(update={"patch": f"{file}:apply"}))

    return plant


def test_a_fault_that_only_the_public_api_shows_is_a_finding(hunt, book, planted, tmp_path):
    planted(
        tmp_path / "shift.py",
        """
from vllm.v1.worker.gpu.sample import prompt_logprob as module
def apply(model):
    score = module.compute_topk_scores
    module.compute_topk_scores = lambda logits, *args, **kwargs: score(logits.roll(1, 0), *args, **kwargs)
""",
    )
    assert hunt("qwen3", "vllm", 1).verdict == "diverged"
    assert [(bug.silent, bug.at_fault, bug.location) for bug in book.ledger.findings] == [(True, "unknown", None)]


@pytest.mark.parametrize("ran_before", [[], ["vllm"]])
def test_a_default_config_that_crashes_is_a_finding_only_if_it_ran_before(hunt, book, planted, tmp_path, ran_before):
    planted(tmp_path / "crash.py", "def apply(model):\n    del model.model.layers[0].mlp.down_proj\n")
    assert hunt("qwen3", "vllm", 1, ran_before=ran_before).verdict == "crashed"
    assert [(bug.silent, bug.at_fault) for bug in book.ledger.findings] == [(False, "engine")] * len(ran_before)


def test_a_new_release_says_what_is_new_and_what_is_fixed(book, tmp_path):
    old = {"engine": "vllm", "types": ["gpt2"], "silent": True, "confirmed": True, "at_fault": "engine"}
    old |= {"first_seen": "0.1", "last_seen": "0.1"}
    with book.changing() as ledger:
        ledger.findings = [
            Bug(id="gone", config={"activation_function": "relu"}, location="transformer.h.0.mlp", **old),
            Bug(id="stays", config={"scale_attn_weights": False}, location="transformer.h.0.attn", **old),
        ]
    command = [sys.executable, "-m", "difftest", "hunt", "gpt2", "--engines", "vllm", "--ledger", book.path]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 1, ran.stderr
    assert "Fixed: gone" in ran.stdout
    assert "The sweep is complete." in ran.stdout
    ledger = Book(book.path).ledger
    version = ledger.architectures[0].version
    assert (ledger.bug("gone").fixed_in, ledger.bug("stays").fixed_in) == (version, None)
    assert (ledger.bug("stays").first_seen, ledger.bug("stays").last_seen) == ("0.1", version)
    (new,) = (bug for bug in ledger.findings if bug.trigger == "scale_attn_weights")
    assert f"New: {new.id}" in ran.stdout
    assert new.id in next(tmp_path.glob("reports/*/hunt.html")).read_text()
