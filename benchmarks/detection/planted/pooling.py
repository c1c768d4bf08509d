"""Faults in a BERT that embeds or scores."""

from __future__ import annotations

from typing import Any

import torch

from benchmarks.detection.planted.parts import LAYER, around, is_vllm


def cls_for_mean(model: Any) -> None:
    from vllm.model_executor.layers.pooler.seqwise.methods import CLSPool, MeanPool

    MeanPool.forward = CLSPool.forward


def encoder_is_causal(model: Any) -> None:
    attention = _bert(model).encoder.layer[LAYER].attention
    if is_vllm(model):

        def forward(
            original: Any, layer: Any, query: Any, key: Any, value: Any, cache: Any, metadata: Any, **more: Any
        ) -> Any:
            output, starts = more["output"], metadata.query_start_loc.tolist()
            for rows in map(slice, starts, starts[1:]):
                q, k, v = (tensor[rows].transpose(0, 1) for tensor in (query, key, value))
                output[rows] = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(0, 1)
            return output

        around(attention.self.attn.impl, "forward", forward)
        return
    attention.self_attn.attn.attn_type = type(attention.self_attn.attn.attn_type).DECODER


def token_types_dropped(model: Any) -> None:
    around(_bert(model).embeddings.token_type_embeddings, "forward", lambda look_up, types: look_up(types * 0))


def pooler_without_tanh(model: Any) -> None:
    setattr(_bert(model).pooler, "act_fn" if is_vllm(model) else "activation", torch.nn.Identity())


def _bert(model: Any) -> Any:
    return model.bert if hasattr(model, "bert") else getattr(model, "model", model)
