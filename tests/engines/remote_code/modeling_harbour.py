"""Remote model code with a custom cache class. It shares no code with transformers' Mistral."""

import torch
from torch import nn
from torch.nn import functional
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast


class HarbourConfig(PretrainedConfig):
    model_type = "harbour"

    def __init__(self, leaky_layer=None, **settings):
        self.leaky_layer = leaky_layer
        self.max_position_embeddings = settings.get("max_position_embeddings")
        super().__init__(**settings)


class HarbourCache:
    def __init__(self):
        self.rows = {}

    def update(self, keys, values, layer):
        earlier = self.rows.get(layer, (keys[:, :, :0], values[:, :, :0]))
        self.rows[layer] = torch.cat([earlier[0], keys], 2), torch.cat([earlier[1], values], 2)
        return self.rows[layer]


class Norm(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(config.hidden_size)), config.rms_norm_eps

    def forward(self, x):
        return functional.rms_norm(x, self.weight.shape, self.weight, self.eps)


class Attention(nn.Module):
    def __init__(self, config, layer):
        super().__init__()
        self.layer, self.width, self.theta = layer, config.head_dim, config.rope_parameters["rope_theta"]
        queries, keys = config.num_attention_heads * self.width, config.num_key_value_heads * self.width
        self.q_proj = nn.Linear(config.hidden_size, queries, bias=False)
        self.k_proj = nn.Linear(config.hidden_size, keys, bias=False)
        self.v_proj = nn.Linear(config.hidden_size, keys, bias=False)
        self.o_proj = nn.Linear(queries, config.hidden_size, bias=False)

    def forward(self, x, positions, cache):
        q, k, v = (
            p(x).unflatten(-1, (-1, self.width)).transpose(1, 2) for p in (self.q_proj, self.k_proj, self.v_proj)
        )
        k, v = cache.update(self.rotate(k, positions), v, self.layer)
        visible = torch.arange(k.shape[2]) <= positions[:, None]
        mixed = functional.scaled_dot_product_attention(self.rotate(q, positions), k, v, visible, enable_gqa=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))

    def rotate(self, x, positions):
        angles = positions[:, None] * self.theta ** -(torch.arange(0, self.width, 2) / self.width)
        first, second = x.chunk(2, -1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class Feedforward(nn.Module):
    def __init__(self, config, layer):
        super().__init__()
        self.leak = 0.01 if layer == config.leaky_layer else 0.0
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x):
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x)) + self.leak * x


class Block(nn.Module):
    def __init__(self, config, layer):
        super().__init__()
        self.input_layernorm, self.self_attn = Norm(config), Attention(config, layer)
        self.post_attention_layernorm, self.mlp = Norm(config), Feedforward(config, layer)

    def forward(self, x, positions, cache):
        x = x + self.self_attn(self.input_layernorm(x), positions, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Body(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Block(config, layer) for layer in range(config.num_hidden_layers))
        self.norm = Norm(config)


class HarbourModel(PreTrainedModel):
    config_class = HarbourConfig
    base_model_prefix = "model"

    def __init__(self, config):
        super().__init__(config)
        self.model, self.lm_head = Body(config), nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def get_input_embeddings(self):
        return self.model.embed_tokens

    def get_output_embeddings(self):
        return self.lm_head

    def forward(self, input_ids, past_key_values=None, use_cache=True):
        cache = past_key_values or HarbourCache()
        positions = torch.arange(input_ids.shape[1]) + (cache.rows[0][0].shape[2] if cache.rows else 0)
        x = self.model.embed_tokens(input_ids)
        for block in self.model.layers:
            x = block(x, positions, cache)
        return CausalLMOutputWithPast(logits=self.lm_head(self.model.norm(x)), past_key_values=cache)
