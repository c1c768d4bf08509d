# Defaults for every case below. The engines are named, so that a missing one fails the run.
engines: [vllm, sglang]
