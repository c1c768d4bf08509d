import pytest

from difftest.case import Case, Setup
from difftest.environments import devices
from difftest.pytest_plugin.gpus import on_own_gpus, share


@pytest.mark.parametrize(
    ("gpus", "needed", "shares"),
    [
        ("0123", 1, ["01", "23"]),
        ("0123", 1, ["0", "1", "2", "3"]),
        ("01234", 2, ["01", "23"]),
        ("01", 1, ["0", "1", "0"]),
        ("0123", 2, ["01", "01", "23", "23"]),
        ("012", 2, ["01", "01", "12"]),
        ("0123", 4, ["0123", "0123"]),
        ("01", 8, ["01", "01"]),
    ],
)
def test_shares(gpus, needed, shares):
    assert ["".join(share(gpus, worker, len(shares), needed)) for worker in range(len(shares))] == shares


def test_a_worker_stays_within_the_visible_gpus(monkeypatch):
    monkeypatch.setattr(devices, "_nvidia_gpus", lambda: ([f"GPU-{number}" for number in range(8)], [], None))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7, 2,GPU-4,5")
    monkeypatch.delenv("HIP_VISIBLE_DEVICES", raising=False)
    engines = (
        Setup(name="plain", engine="vllm"),
        Setup(name="piped", engine="vllm", args={"pipeline_parallel_size": 2}),
        Setup(name="pinned", engine="vllm", env={"CUDA_VISIBLE_DEVICES": "0"}),
    )
    case = Case(name="q", model="a/b", engines=engines)

    def visible(case, worker):
        placed = on_own_gpus(case, worker, 4)
        return [setup.env["CUDA_VISIBLE_DEVICES"] for setup in (placed.reference, *placed.engines)]

    assert visible(case, 1) == ["2", "2", "7,2", "0"]
    assert visible(case.model_copy(update={"tensor_parallel": 2}), 3) == ["GPU-4,5", "GPU-4,5", "7,2,GPU-4,5", "0"]
