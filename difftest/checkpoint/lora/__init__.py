"""LoRA adapters in peft's layout. Only `files` can be imported without torch."""
