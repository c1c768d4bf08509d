"""What counts as a hit, whose it is, and which hits are one bug."""

import math

import pytest

from difftest.hunt import triage
from difftest.hunt.comparison import Base, gaps
from difftest.hunt.pair import fewest_requests
from difftest.hunt.trials import Reply, Requests
from difftest.trace.capture import Crash
from difftest.trace.hunt import Answer, Variation


def answers(prompt=(-1.0,) * 8, output=(-2.0,) * 3, tokens=(5, 6, 7)):
    return {"text": Answer(tokens=list(tokens), prompt=list(prompt), output=list(output))}


CLEAN = Base(answers(), answers(), "float32")


def test_rounding_is_no_hit():
    assert CLEAN.new_gap(answers(prompt=[-1.000002] * 8), answers()) is None


def test_a_hit_is_cut_after_its_first_wrong_position():
    gap = CLEAN.new_gap(answers(prompt=[-1.0] * 5 + [-1.01] * 3), answers())
    assert fewest_requests(gap) == Requests(tokens=6, image=False, decode_steps=0)


def test_a_hit_in_decode_keeps_its_steps():
    assert fewest_requests(CLEAN.new_gap(answers(output=[-2.0, -2.1, -2.0]), answers())) == Requests(image=False)


@pytest.mark.parametrize("prompt", [[math.nan] * 8, [-math.inf] * 8, [-1.0] * 7, []])
def test_an_answer_that_is_not_finite_or_is_cut_short_is_a_hit(prompt):
    assert CLEAN.new_gap(answers(prompt=prompt), answers()).size == math.inf


def test_nothing_is_compared_after_a_tie_sends_the_two_apart():
    found = gaps(answers(tokens=(5, 9, 1), output=(-2.0, -2.0, -9.0)), answers())
    assert [(gap.phase, gap.size, len(gap.rows)) for gap in found] == [("prefill", 0, 8), ("decode", 0, 2)]


def test_a_fault_of_the_base_is_no_new_hit_but_an_ignored_key_is():
    wrong = answers(prompt=[-2.0] * 8)
    base, moved = Base(answers(), wrong, "float32"), answers(prompt=[-1.2] * 8)
    assert base.new_gap(answers(prompt=[-2.2] * 8), moved) is None
    assert base.new_gap(wrong, moved).size == pytest.approx(0.8)


@pytest.mark.parametrize(
    ("crash", "refuses"),
    [
        (Crash(exception="ValueError: Only silu", source="raise ValueError", frame="MLP.__init__, m.py:1"), True),
        (Crash(exception="AssertionError", source="assert config.tied", frame="Model.__init__, m.py:1"), True),
        (Crash(exception="RuntimeError: gelu is not supported", during="run", source="raise RuntimeError"), True),
        (Crash(exception="RuntimeError: shape '[3]' is invalid for input", during="run", source="x.view(3)"), False),
        (Crash(exception="TypeError: unsupported operand type(s) for *", source="x = 2 * config.window"), False),
        (Crash(exception="AssertionError", source="assert sum(sections) == width"), False),
        (Crash(exception="ValueError: no lm_head", source="raise E", frame="Loader._load_module, u.py:1"), False),
        (Crash(exception="AttributeError: head_dim", source="x = config.head_dim"), False),
        (Crash(exception="AssertionError", during="run", source="assert a.shape == b.shape"), False),
        (Crash(exception="NotImplementedError", during="run", source="raise NotImplementedError"), False),
        (Crash(exception="AssertionError: only GQA is supported", during="run", source="assert grouped"), False),
        (Crash(exception="ValueError: sinks are not supported", during="run", source="raise ValueError("), True),
    ],
)
def test_a_refusal_is_told_from_a_crash(crash, refuses):
    assert triage.is_refusal(crash) is refuses


def test_a_crash_in_a_shared_layer_is_put_down_to_the_model_that_built_it():
    crash = Crash(exception="", frame="Linear.weight_loader, sglang/srt/layers/linear.py:9")
    reply = Reply(crash=crash, model_file="sglang/srt/models/olmo.py")
    assert triage.crash_source(reply, "num_key_value_heads") == "sglang/srt/models/olmo.py"
    assert triage.crash_source(reply, "rope scaling/yarn") == "sglang/srt/layers/linear.py:9"


def test_an_id_is_stable_and_does_not_depend_on_the_line():
    def made(place, cause="sliding_window", silent=True):
        return triage.bug_id("sglang", f"sglang/srt/models/{place}", Variation(name="", cause=cause), silent=silent)

    assert made("llama.py:272") == made("llama.py:300") == "sglang-55f58400"
    assert len({made("llama.py"), made("phi.py"), made("llama.py", "mlp_bias"), made("llama.py", silent=False)}) == 4


def test_a_rotary_class_is_a_known_source_only_if_the_model_has_no_other():
    plain, scaled = "RotaryEmbedding, rotary/base.py:10", "YaRN, rotary/yarn.py:20"
    assert triage.candidates(Reply(model_file="m.py", rotary=[scaled])) == ["m.py", "rotary/yarn.py:20"]
    assert triage.candidates(Reply(model_file="m.py", rotary=[plain, scaled])) == ["m.py"]
