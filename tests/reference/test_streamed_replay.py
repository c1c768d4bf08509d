"""The replay of a real engine's capture is the same whether the reference is streamed or in memory."""

from contextlib import closing

import torch

from difftest.case import load_case
from difftest.reference import replay
from difftest.reference.model import ReferenceModel
from difftest.reference.offload import limit
from difftest.runner.reference_client import ReferenceClient
from difftest.runner.started_engine import launch_for, start
from difftest.trace import records
from difftest.trace.plan import PlanRequest


def both_replays(runner, case, folder, monkeypatch):
    (setup,) = case.candidates
    with closing(ReferenceClient(runner.resources, case, case.dtypes[0])) as client:
        client.prepare()
        with start(runner.resources, client, setup, launch_for(client, setup), folder, folder / "log") as engine:
            capture = engine.capture(client.plan_file)
        assert engine.crash is None
        request = records.read(client.scratch / "plan-request.json", PlanRequest)
        request.threads, replays = torch.get_num_threads(), []
        for gigabytes in ("1", "0"):
            monkeypatch.setenv(limit.VARIABLE, gigabytes)
            replays.append(replay.measure(ReferenceModel(request, folder), client.plan, capture, ()))
    return replays


def test_a_hybrid_model_with_an_image(runner, write_case, tmp_path, monkeypatch):
    from PIL import Image

    Image.effect_mandelbrot((64, 96), (-2, -1, 1, 1), 20).convert("RGB").save(tmp_path / "image.png")
    inputs = [{"token_ids": [*range(5, 45)]}, {"prompt": "Look.", "images": ["image.png"]}, {"prompt": "Hello there"}]
    case = load_case(write_case("qwen3_5", "vllm", dtype="bfloat16", inputs=inputs, paths=[], decode_steps=2))
    in_memory, streamed = both_replays(runner, case, tmp_path, monkeypatch)
    assert {"media", "in", "out", "key", "conv", "state", "logits"} <= {series.side for series in streamed.series}
    assert len(streamed.agreements) == 3
    assert streamed == in_memory
