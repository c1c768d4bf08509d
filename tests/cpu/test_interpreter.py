"""The patches to Triton cannot be undone, so the kernels run in one child process, which prints their errors."""

import json
import os
import subprocess
import sys

import pytest

KERNELS = """
import json
from difftest.cpu import triton_interpreter
triton_interpreter.install()
import torch, triton, triton.language as tl

exp = tl.exp

@triton.jit
def compute(wide, narrow, out, WHAT: tl.constexpr):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    w, n = tl.load(wide + at), tl.load(narrow + at)
    if WHAT == "rounding":
        result = w.to(tl.bfloat16)
    elif WHAT == "arithmetic":
        result = -n * n + n
    elif WHAT == "comparison":
        result = tl.where(n < -n, n, 2 * n)
    elif WHAT == "dot":
        result = tl.dot(n, n)
    elif WHAT == "scan":
        result = tl.cumsum(n, 1, dtype=tl.float32)
    elif WHAT == "repeats":  # the same operations on the same types, with other values and constants
        result = w * w + w * (w + 1) + (w + 2)
    elif WHAT == "alias":
        result = exp(w)
    else:
        result = w
        for step in range(3):
            result += step.to(tl.float32)
    tl.store(out + at, result.to(tl.float32))

@triton.jit
def reverse(source, out, count):
    at = tl.arange(0, 2048)
    values = tl.load(source + 2 * (count - 1 - at), mask=at < count, other=-1)
    tl.store(out + at, values, mask=at % 3 > 0)

torch.manual_seed(0)
w = torch.randn(16, 16)
w[0, :3] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 2 - 2**-9])  # two ties, and a carry into the exponent
n = w.bfloat16()
expected = {
    "rounding": n, "arithmetic": -n * n + n, "comparison": torch.where(n < 0, n, 2 * n),
    "dot": n.float() @ n.float(), "scan": n.float().cumsum(1), "alias": w.exp(), "loop": w + 3,
    "repeats": w * w + w * (w + 1) + (w + 2),
}
errors = {}
for what, value in expected.items():
    out = torch.empty(16, 16)
    compute[(1,)](w.flip(0), n.flip(1), out, what)  # the second launch repeats what the first recorded
    compute[(1,)](w, n, out, what)
    errors[what] = float((out - value.float()).abs().max())
source, out = torch.randn(3000).bfloat16(), torch.zeros(2048).bfloat16()
reverse[(1,)](source, out, 1500)
value = torch.cat([source[::2].flip(0), -torch.ones(548)]) * (torch.arange(2048) % 3 > 0)
errors["memory"] = float((out - value).abs().max())
print(json.dumps(errors))
"""


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    script = tmp_path_factory.mktemp("triton") / "kernels.py"
    script.write_text(KERNELS)
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    return json.loads(subprocess.check_output([sys.executable, script], env=environment))


@pytest.mark.parametrize("what", ["rounding", "arithmetic", "comparison", "memory"])
def test_bfloat16_equals_torch_to_the_bit(errors, what):
    assert errors[what] == 0


@pytest.mark.parametrize("what", ["dot", "scan", "alias", "loop", "repeats"])
def test_interpreted_kernels_match_torch(errors, what):
    assert errors[what] < 1e-5
