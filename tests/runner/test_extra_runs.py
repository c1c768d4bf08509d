"""A failure in an extra run is reported, and takes nothing from the main run."""

from types import SimpleNamespace

from difftest.case import Setup
from difftest.errors import CouldNotTest
from difftest.runner.extra.output import OutputRun
from difftest.runner.extra.served import ServedRun
from difftest.runner.extra.unread_keys import UnreadKeysRun
from difftest.trace.capture import Capture, Crash
from difftest.trace.replay import Served
from difftest.trace.sampling import OutputPlan, Outputs
from tests.support.evidence import evidence_of, judged

SETUP = Setup(name="vllm", engine="vllm")


def reference(call):
    return SimpleNamespace(call=call, setup=SETUP, scratch=None, plan_file=None)


def test_keys_that_could_not_be_tried_are_a_gap(tmp_path):
    def fail(*args, **kwargs):
        raise CouldNotTest("Out of memory.")

    evidence = evidence_of()
    evidence.plan.config_keys = ["clip_qkv"]
    UnreadKeysRun(reference(fail), SETUP, tmp_path, None).after(evidence, SimpleNamespace(config_reads=set))
    assert [gap.stage for gap in judged(evidence).gaps if "Out of memory." in gap.reason] == ["settings"]


def test_an_unreadable_sampler_does_not_discard_the_capture_of_a_served_run(tmp_path):
    def sample(*args, **kwargs):
        engine.crash = Crash(kind="could-not-test", cause="unreadable", exception="No rows.")

    engine = SimpleNamespace(crash=None, call=sample, renew_timeout=lambda: None)
    served, output = (kind(reference(lambda *_, **__: []), SETUP, tmp_path, None) for kind in (ServedRun, OutputRun))
    served._served, served._plan_file = Served(), None
    output._plan, output._plan_file, output._outputs = OutputPlan(requests=[]), None, Outputs()
    output.during(engine)
    evidence = evidence_of({"quick|h.0.attn|out": [0.5]}, crash=engine.crash)
    for run in (served, output):
        run.after(evidence, Capture(tmp_path))
    assert evidence.replay.series
    assert [gap.reason for gap in evidence.outputs.gaps] == ["No rows."]
