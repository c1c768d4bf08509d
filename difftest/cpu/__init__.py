"""Substitutes for GPU kernels, shared by the engines. See docs/cpu-route.md."""
