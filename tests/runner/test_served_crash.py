"""The exception type that a crash of the served run is reported with."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from difftest.judge import Evidence
from difftest.runner.extra.served import ServedRun
from difftest.trace.capture import Crash, Launch


@pytest.mark.parametrize(
    ("kind", "seen", "reported"),
    [
        ("raised", "KeyError", "As"),  # what baselines of format 1 hold
        ("killed", "KeyError", "KeyError"),
        ("killed", None, None),
        ("hung", None, None),
    ],
)
def test_only_a_raised_exception_gets_the_type_of_old_baselines(tmp_path, kind, seen, reported):
    engine = SimpleNamespace(
        crash=Crash(kind=kind, exception="It stopped.", exception_type=seen), call=lambda job, **arguments: None
    )
    plan = SimpleNamespace(reference="transformers", inputs=[])
    run = ServedRun(
        SimpleNamespace(plan=plan), SimpleNamespace(args={}), tmp_path, lambda launch, name: nullcontext(engine)
    )
    evidence = Evidence(plan=plan)

    run.before(Launch(model="m", dtype="float32"))
    run.after(evidence, None)

    assert (evidence.crash.kind, evidence.crash.exception_type) == (kind, reported)
