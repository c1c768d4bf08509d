"""Offload the reference's weights: they stay as the checkpoint stores them, and are converted for each operation.

`placement` decides where they stay, from what `limit` measures. `loader` makes transformers build a model whose
parameters are `OffloadedTensor`s, which `tensor` defines, and `dequantised` does so for a quantised checkpoint. `store`
tracks each tensor's `sources`, and `cache` holds what has been read. `lockstep` runs all inputs a layer at a time.
"""
