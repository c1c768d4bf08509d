"""Reading the stack dump of a process that died or hung."""

import importlib.util

import pytest

from difftest.runner.process.post_mortem import _top_frame


@pytest.mark.parametrize(
    "module",
    [
        "difftest.cpu.kernels.attention",
        "difftest.engines.base",
        "difftest.observe.calls",
        "difftest.reference.replay",
        "difftest.worker.jobs",
    ],
)
def test_the_frame_that_is_reported_is_the_engines_and_not_difftests(module):
    dump = (
        "Current thread 0x1 (most recent call first):\n"
        f'  File "{importlib.util.find_spec(module).origin}", line 1 in ours\n'
        '  File "/venv/lib/python3.11/site-packages/vllm/model.py", line 7 in forward\n'
    )
    assert _top_frame(dump) == "forward, vllm/model.py:7"
