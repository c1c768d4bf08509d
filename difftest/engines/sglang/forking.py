"""Make SGLang fork its processes, so that each one does not import the engine again. Never use this with CUDA."""

import multiprocessing
import types


def install() -> None:
    from sglang.srt.entrypoints import engine
    from sglang.srt.managers import data_parallel_controller

    # Engine always uses spawn, and has no setting to change that.
    fork = multiprocessing.get_context("fork")
    engine.mp = types.SimpleNamespace(Process=fork.Process, Pipe=fork.Pipe, set_start_method=lambda *_, **__: None)
    data_parallel_controller.mp = fork
