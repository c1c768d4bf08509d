"""The reference is plain PyTorch, whatever kernel packages are installed beside it."""

import importlib
import sys

import pytest
import torch

from difftest.checkpoint import kernels
from difftest.checkpoint.architecture import model_class
from difftest.engines.hf import loading
from difftest.reference.model import ReferenceModel
from difftest.reference.planning import make_plan
from difftest.trace.plan import PlannedInput, PlanRequest

NAMES = ("fla", "mamba_ssm", "causal_conv1d")


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Install the packages, and then import the reference's loader as a new process would."""
    for name in NAMES:
        (tmp_path / f"{name}.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    kernels.reveal()
    spec = importlib.util.spec_from_file_location("loading_again", loading.__file__)
    spec.loader.exec_module(importlib.util.module_from_spec(spec))
    yield
    for name in NAMES:
        sys.modules.pop(name, None)
    kernels.hide()


@pytest.mark.parametrize("name", NAMES)
def test_transformers_does_not_find_kernel_packages(installed, name):
    assert importlib.util.find_spec(name) is None
    with pytest.raises(ImportError):
        importlib.import_module(name)


def test_a_checkpoints_own_code_may_use_them_and_the_plan_says_so(installed, made, tmp_path):
    model_class({"model_type": "llama", "auto_map": {"AutoModelForCausalLM": "own.Model"}}, trust_remote_code=True)
    importlib.import_module("mamba_ssm")
    folder, inputs = str(made("llama")), [PlannedInput(name="a", ids=[5, 6], decode_ids=[7])]
    request = PlanRequest(checkpoint=folder, reference=folder, dtype="float32", inputs=inputs, effort="quick")
    request.threads = torch.get_num_threads()
    plan = make_plan(ReferenceModel(request), tmp_path)
    assert any("mamba_ssm" in gap.reason for gap in plan.gaps)
    assert not torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction
