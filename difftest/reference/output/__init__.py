"""The output stage in the reference's interpreter: its requests, and the oracle that checks an engine's replies.

The oracle starts from the logits that the engine's sampler was given, so it needs the tokenizer but not the model.
"""
