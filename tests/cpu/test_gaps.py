import importlib

import pytest
import torch

from difftest.cpu.patching import refusing_gpu_code
from difftest.engines.sglang import cpu as sglang_cpu
from difftest.engines.vllm import cpu as vllm_cpu
from difftest.errors import CouldNotTest

if torch.zeros(1).is_cuda:
    from torch import bmm as cuda_only


def insist_on_cuda():
    assert torch.zeros(1).is_cuda


def insist_on_complex():
    assert torch.zeros(1).is_complex()


@pytest.mark.parametrize(
    "code",
    [
        insist_on_cuda,
        lambda: cuda_only(),
        lambda: torch.ops._C.absent_kernel(),
        lambda: importlib.import_module("sgl_absent"),
    ],
)
def test_code_that_needs_a_gpu_could_not_be_tested(code):
    with pytest.raises(CouldNotTest, match="Run it on a GPU"):
        refusing_gpu_code(code)()


@pytest.mark.parametrize(
    ("code", "error"),
    [
        (insist_on_complex, AssertionError),
        (lambda: misspelt(), NameError),  # noqa: F821
        (lambda: torch.nn.Identity().conv_dim, AttributeError),
        (lambda: torch.zeros(4).narrow(0, 0, 5), RuntimeError),
        (lambda: importlib.import_module("absent_modeling_file"), ModuleNotFoundError),
    ],
)
def test_any_other_failure_is_raised_unchanged(code, error):
    with pytest.raises(error):
        refusing_gpu_code(code)()


@pytest.mark.parametrize("route", [vllm_cpu, sglang_cpu])
def test_the_plugin_declines_outside_the_cpu_route(route, monkeypatch):
    monkeypatch.delenv("DIFFTEST_CPU_ROUTE", raising=False)
    assert route.platform_plugin() is None
