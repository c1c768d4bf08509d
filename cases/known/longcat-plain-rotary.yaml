model: {tiny: longcat_flash}
engines: [sglang]
paths: []
expect:
  - engine: sglang
    versions: "<=1.0.1"
    stage: load
    code: exception
    message: "argument of type 'NoneType' is not iterable"
    reason: Its config class sets rope_scaling to None, which also clears rope_parameters, and the layer looks inside that.
