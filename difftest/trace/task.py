"""What a model is run for."""

from typing import Literal, get_args

Task = Literal["generate", "embed", "classify", "score", "transcribe"]
TASKS: tuple[Task, ...] = get_args(Task)
POOLING: tuple[Task, ...] = ("embed", "classify", "score")
"""The tasks that end in a pooled output. They have no logits over the vocabulary, and no decode."""
