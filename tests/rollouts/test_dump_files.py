"""The layouts in which RL frameworks dump one and the same rollout."""

import io
import json
import os
import pickle

import msgpack
import pytest
import torch

from difftest.case import load_case
from difftest.errors import BadUsage

PROMPT, COMPLETION, LOGPROBS = [5, 6, 7], [8, 9], [-0.5, -1.25]


class DataProto:
    """verl pickles its batch as a file of `torch.save`, beside the other columns and `meta_info`."""

    def __getstate__(self):
        padded = {
            "prompts": [[0, *PROMPT]],
            "responses": [[*COMPLETION, 0]],
            "attention_mask": [[0, 1, 1, 1, 1, 1, 0]],
            "response_mask": [[1, 1, 0]],
            "rollout_log_probs": [[*LOGPROBS, -1.0]],
        }
        torch.save({name: torch.tensor(rows) for name, rows in padded.items()}, file := io.BytesIO())
        return file.getvalue(), {}, {"temperature": 0.5}


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("was-run",)


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


NEMO = {
    "token_ids": [[*PROMPT, *COMPLETION, 0]],
    "input_lengths": [5],
    "token_loss_mask": [[0, 0, 0, 1, 1, 0]],
    "generation_logprobs": [[0, 0, 0, *LOGPROBS, 0]],
}
SLIME = {"tokens": PROMPT + COMPLETION, "response_length": 2, "loss_mask": None, "rollout_log_probs": LOGPROBS}
FILES = {
    "verl.pkl": lambda: pickle.dumps(DataProto()),
    "nemo.jsonl": lambda: json.dumps(NEMO).encode(),
    "slime.pt": lambda: saved({"rollout_id": 3, "samples": [SLIME]}),
    "prime.bin": lambda: msgpack.packb([[[PROMPT, [False] * 3, COMPLETION, [True] * 2, LOGPROBS]], 7]),
    "own.csv": lambda: (
        f'\ufefftoken_ids,completion_ids,logprobs\r\n"{PROMPT}","{COMPLETION}","{LOGPROBS}"\r\n'.encode()
    ),
}


@pytest.fixture
def read(tmp_path):
    def inputs(name, content):
        (tmp_path / name).write_bytes(content)
        (tmp_path / "case.yaml").write_text(f"model: a/b\ninputs: {{file: {name}}}")
        return load_case(tmp_path / "case.yaml").inputs

    return inputs


@pytest.mark.parametrize("name", FILES)
def test_every_layout_gives_the_same_rollout(read, name):
    (found,) = read(name, FILES[name]())

    assert [[*found.token_ids], [*found.completion_ids], [*found.logprobs]] == [PROMPT, COMPLETION, LOGPROBS]
    assert (found.sampling and found.sampling.temperature) == (0.5 if name == "verl.pkl" else None)


def test_a_pickle_runs_no_code(read, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    (found,) = read("slime.pkl", pickle.dumps({"samples": [SLIME | {"metadata": RunsCode()}]}))

    assert ([*found.logprobs], (tmp_path / "was-run").exists()) == (LOGPROBS, False)


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"logprobs": [-1.0]}, "has 1 values for 2 tokens"),
        ({"logprobs": [0.6, 0.3]}, "a log-probability is at most 0"),
        ({"logprobs": LOGPROBS, "loss_mask": [1, 2]}, "expected 0 or 1"),
    ],
)
def test_a_wrong_row_is_named_with_its_line(read, row, problem):
    with pytest.raises(BadUsage, match=f"dump.jsonl:1.*{problem}"):
        read("dump.jsonl", json.dumps({"token_ids": PROMPT, "completion_ids": COMPLETION} | row).encode())


def test_a_damaged_file_is_refused(read):
    with pytest.raises(BadUsage, match="cannot be read as a dump of verl or slime"):
        read("slime.pt", FILES["slime.pt"]()[:200])


def test_a_dump_without_the_samplers_values_says_so(tmp_path):
    row = {"prompts": PROMPT, "responses": COMPLETION, "old_log_probs": LOGPROBS}
    (tmp_path / "verl.jsonl").write_text(json.dumps(row))
    (tmp_path / "case.yaml").write_text("model: a/b\ninputs: {file: verl.jsonl}")

    assert "only the trainer's log-probabilities" in " ".join(load_case(tmp_path / "case.yaml").input_notes)
