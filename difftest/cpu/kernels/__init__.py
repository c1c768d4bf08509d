"""PyTorch versions of GPU kernels that both engines need. They import neither an engine nor Triton."""
