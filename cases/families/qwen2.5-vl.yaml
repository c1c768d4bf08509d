# A vision tower with windowed attention, and rotary positions in three dimensions.
model: {tiny: qwen2_5_vl}
dtype: bfloat16
modalities: [image] # known/qwen2.5-vl-frame-rate.yaml has the video
paths: []
expect:
  - engine: sglang
    versions: "<=1.0.1"
    stage: processor
    code: chat-ids
    reason: A chat without images gets a second BOS token.
