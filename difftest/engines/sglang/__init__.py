"""SGLang, through `sglang.Engine`."""
