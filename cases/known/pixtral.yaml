model: {tiny: pixtral, config: {vision_config: {hidden_act: gelu}}}
paths: []
expect:
  - engine: sglang
    versions: "<=1.0.1"
    location: "model.vision_tower.*.feed_forward"
    reason: The vision MLP always uses SiLU.
  - engine: sglang
    versions: "<=1.0.1"
    stage: processor
    code: chat-ids
    reason: A chat without images gets a second BOS token.
