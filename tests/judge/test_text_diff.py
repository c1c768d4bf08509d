"""A prompt or chat that an engine encodes differently is shown as text."""

from difftest.judge import processor
from difftest.judge.evidence import Evidence
from difftest.judge.text_diff import diff
from difftest.trace.capture import Processed
from difftest.trace.plan import Plan, PlannedInput
from difftest.trace.replay import Decoded, Replay


def test_spaces_and_line_ends_show():
    assert diff("a\nb\nc\nd", "a\nb\nc \nd") == ['  "b\\n"', '- "c\\n"', '+ "c \\n"', '  "d"']


def test_a_long_line_is_cut_to_where_it_differs():
    removed, added = diff("x" * 500 + "old" + "y" * 500, "x" * 500 + "new" + "y" * 500)
    assert ("xoldy" in removed, "xnewy" in added, max(len(removed), len(added)) < 100) == (True, True, True)


def test_many_changes_are_cut_short():
    lines = diff("".join(f"{n}\n-\n-\n-\n" for n in range(50)), "".join(f"{n}!\n-\n-\n-\n" for n in range(50)))
    assert (len(lines), lines[0], lines[-1]) == (10, '- "0\\n"', "  and more below that")


def test_texts_that_look_alike_are_spelled_out():
    assert diff("caf\u00e9", "cafe\u0301") == ['- "caf\\u00e9"', '+ "cafe\\u0301"']


def message(decoded):
    plan = Plan(dtype="float32", inputs=[PlannedInput(name="p", prompt="ab", ids=[1, 2])], token_text={"1": "a"})
    evidence = Evidence(plan=plan, processed=Processed(ids={"p": [3]}), replay=Replay(decoded=decoded))
    (finding,) = processor.judge(evidence).findings
    return finding.message


def test_the_same_text_in_other_tokens_shows_the_tokens():
    text = message({"p": Decoded(reference="ab", engine="ab", tokens={"2": "b", "3": "ab"})})
    assert 'from position 0 it has [3 "ab"], and the reference [1 "a", 2 "b"].' in text


def test_a_capture_without_the_text_still_shows_the_ids():
    assert 'it has [3], and the reference [1 "a", 2].' in message({})
