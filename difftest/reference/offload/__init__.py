"""Offload the reference's weights: they stay in files, and are read for one operation at a time.

`limit` decides whether to offload. `loader` makes transformers build a model whose parameters are `OffloadedTensor`s,
which `tensor` defines. `store` tracks where their values are on disk.
"""
