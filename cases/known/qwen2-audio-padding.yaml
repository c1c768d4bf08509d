model: {tiny: qwen2_audio}
modalities: [audio]
paths: []
decode_steps: 2
expect:
  - engine: sglang
    versions: "<=1.0.1"
    location: "model.audio_tower.layers.*.self_attn"
    reason: The audio tower gets no padding mask, so it attends to the silence after the clip.
  - {engine: sglang, versions: "<=1.0.1", code: chat-ids, reason: A chat without audio gets a second BOS token.}
