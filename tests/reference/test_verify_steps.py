"""The acceptance rate, and a request that goes on from a draft which its reply does not have."""

from difftest.observe.sampler import sampled_rows
from difftest.reference.output.speculation import add_findings
from difftest.trace.sampling import Completion, OutputPlan, OutputRequest, Outputs, Reply, Sampling
from difftest.trace.speculation import Acceptance, chain

TREE = [-1, 0, 0, 2]


def checked(reply, *steps):
    """`steps` has the position of row 0, the ids and the tree of each verify step. The prompt is one token."""
    request = OutputRequest(name="free", ids=[1], sampling=Sampling(), drafts=[])
    rows = sampled_rows("r", 1, [1], None)
    rows += [row for start, ids, parents in steps for row in sampled_rows("r", start + len(ids), ids, parents)]
    outputs, replies = Outputs(), {"free": Reply(completions=[Completion(id="r", tokens=reply)])}
    add_findings(outputs, OutputPlan(requests=[request]), replies, {"r": rows})
    return outputs


def test_the_rate_counts_the_depth_of_a_tree_and_no_draft_past_the_reply():
    outputs = checked([2, 3, 4, 5, 6], (1, [2, 9, 3, 9], TREE), (3, [4, 5, 6, 7], chain(4)))

    assert (outputs.acceptance, outputs.wrong) == (Acceptance(steps=2, drafted=4, accepted=3), [])


def test_a_right_draft_that_the_engine_rejects_is_not_counted():
    outputs = checked([2, 3, 4], (1, [2, 3], chain(2)), (2, [3, 9], chain(2)))

    assert (outputs.acceptance, outputs.wrong) == (Acceptance(steps=2, drafted=2, accepted=0), [])


def test_going_on_from_a_wrong_draft_is_a_finding():
    (wrong,) = checked([2, 3, 4, 5], (1, [2, 9], chain(2)), (3, [4, 9], chain(2))).wrong

    assert wrong.code == "fed-token"
    assert "went on from 9, and the reply has token 3 there. This is output token 1." in wrong.message
