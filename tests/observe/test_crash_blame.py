"""Which side an exception is attributed to, and which exception in a chain is the root cause."""

import errno
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from difftest.cpu.kernels.attention import Mask, Scoring, attend
from difftest.cpu.patching import refusing_gpu_code
from difftest.observe import crash
from difftest.observe.provenance import Provenance
from difftest.observe.steps import Step, snapshot
from difftest.observe.wrapping import private_api, wrap


def described(function, *args):
    with pytest.raises(Exception) as caught:
        function(*args)
    return crash.describe(caught.value)


def raising(error):
    def fail(*args, **kwargs):
        raise error

    return fail


def wrapped(function, around):
    owner = SimpleNamespace(function=function)
    wrap(owner, "function", around)
    return owner.function


@pytest.fixture(autouse=True)
def trace(tmp_path, monkeypatch):
    monkeypatch.setenv("DIFFTEST_TRACE", str(tmp_path))


@pytest.mark.parametrize("function", [torch.mm, torch.nn.Linear(3, 3), raising(TypeError("planted"))])
def test_an_error_in_a_forwarded_call_is_blamed_on_the_caller(function):
    found = described(wrapped(function, crash.reporting), torch.ones(2))
    assert found.kind == "raised"
    assert "difftest/" not in found.frame


def test_a_failed_copy_under_provenance_is_blamed_on_the_loader():
    layer = torch.nn.Linear(3, 2)

    def load(stored):
        with Provenance(layer).watching():
            layer.weight.data.copy_(stored)

    found = described(load, torch.ones(2, 4))
    assert (found.kind, found.source) == ("raised", "layer.weight.data.copy_(stored)")
    assert found.shapes == {"stored": "[2, 4] float32"}


def test_an_error_in_difftests_code_is_blamed_on_difftest():
    found = described(snapshot, None)
    assert (found.kind, found.frame.partition(",")[0]) == ("could-not-test", "snapshot")
    assert found.exception.startswith("difftest itself failed: AttributeError")


def test_misuse_of_a_library_is_blamed_on_difftest(tmp_path):
    step = Step(tmp_path / "step", [], 0)
    step.add("sparse", torch.eye(2).to_sparse())
    found = described(step.flush)
    assert (found.kind, found.frame.partition(",")[0]) == ("could-not-test", "Step.flush")


def test_a_hook_with_the_wrong_signature_is_blamed_on_difftest():
    assert described(wrapped(print, snapshot), "one more").kind == "could-not-test"


def test_a_kernel_fault_that_surfaces_in_a_snapshot_is_blamed_on_the_engine():
    def copying(text):  # torch raises it from C++, so the last frame is difftest's
        return described(snapshot, SimpleNamespace(detach=partial(torch._assert_async, torch.tensor(0), text)))

    assert copying("CUDA error: an illegal memory access was encountered").kind == "raised"
    assert copying("some other error").kind == "could-not-test"


def test_a_substitute_is_blamed_for_its_code_but_not_for_bad_input_shapes():
    query, keys = torch.ones(1, 2, 8), torch.ones(1, 2, 4)
    rejected = described(attend, query, keys, keys, Scoring(1.0), Mask())
    assert (rejected.kind, ", difftest/" in rejected.frame) == ("raised", True)
    assert described(attend, query, query, query, None, Mask()).kind == "could-not-test"


def test_code_that_needs_a_gpu_stays_untested_however_the_engine_wraps_it():
    def engine():
        try:
            refusing_gpu_code(lambda: torch.ops._C.no_such_kernel)()
        except Exception:
            raise RuntimeError("the worker failed")  # noqa: B904

    found = described(engine)
    assert found.kind == "could-not-test"
    assert found.exception.endswith("Run it on a GPU.")


def test_a_moved_private_api_is_not_a_crash():
    def read():
        with private_api("the cache", "torch"):
            return torch.no_such_attribute

    assert described(read).exception.startswith("difftest cannot read the cache of torch")


def test_an_exception_caught_by_a_fallback_is_not_the_root_cause():
    def engine():
        try:
            raise ImportError("optional")
        except ImportError:
            return 1 / 0

    assert described(engine).exception.startswith("ZeroDivisionError")


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (MemoryError(), "could-not-test"),
        (torch.OutOfMemoryError("Tried to allocate 2 GiB"), "could-not-test"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), "could-not-test"),
        (ValueError("Free memory on device (1/80 GiB) on startup is less than desired"), "could-not-test"),
        (OSError(errno.ENOSPC, "full"), "could-not-test"),
        (OSError(errno.ENOENT, "No such file", "out of memory.bin"), "raised"),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), "raised"),
    ],
)
def test_running_out_of_memory_or_disk_is_not_a_crash(error, kind):
    assert described(raising(error)).kind == kind


def test_a_module_that_fails_to_build_is_named():
    class Attention(torch.nn.Module):
        def __init__(self, heads, prefix):
            assert heads % 2 == 0

    found = described(Attention, 3, "model.layers.4.self_attn")
    assert (found.module, found.module_class) == ("model.layers.4.self_attn", "Attention")
