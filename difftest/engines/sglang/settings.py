"""What the built modules use."""

from typing import Any


def read(model: Any, modules: dict[str, str], plan: Any) -> dict[str, Any]:
    return {}
