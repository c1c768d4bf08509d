"""vLLM, through `vllm.LLM`."""
