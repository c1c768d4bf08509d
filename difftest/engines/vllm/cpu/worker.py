"""vLLM's GPU worker and GPU model runner on the CPU device, with no profiling or warm-up run."""

from contextlib import AbstractContextManager, nullcontext

import torch
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes
from vllm.v1.worker.workspace import init_workspace_manager

from difftest.cpu.patching import refusing_gpu_code
from difftest.engines.vllm import cpu
from difftest.engines.vllm.cpu.sleep import DiscardingBackend
from difftest.observe.wrapping import wrapped

_DEFAULT_CACHE_BYTES = 256 << 20


class CpuRouteWorker(Worker):
    load_model = refusing_gpu_code(Worker.load_model)
    initialize_from_config = refusing_gpu_code(Worker.initialize_from_config)
    execute_model = refusing_gpu_code(Worker.execute_model)
    sample_tokens = refusing_gpu_code(Worker.sample_tokens)
    reload_weights = refusing_gpu_code(Worker.reload_weights)

    def init_device(self) -> None:
        cpu.install()
        from vllm.v1.worker.gpu.model_runner import GPUModelRunner

        self.device = torch.device("cpu")
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        init_workspace_manager(self.device)
        self.model_runner = GPUModelRunner(self.vllm_config, self.device)

    def sleep(self, level: int = 1) -> None:
        self._sleep_mode_backend = DiscardingBackend(self.model_runner.model)
        # vLLM asserts that free memory did not shrink, and here every other process changes that.
        with wrapped(torch.accelerator, "get_memory_info", lambda original: (0, 0)):
            super().sleep(level)

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager:
        return nullcontext()

    def determine_available_memory(self) -> int:
        return self.cache_config.kv_cache_memory_bytes or _DEFAULT_CACHE_BYTES

    def compile_or_warm_up_model(self) -> CompilationTimes:
        return CompilationTimes(language_model=0.0, encoder=0.0)
