"""Keep optional kernel packages out of transformers, so that the reference cannot share a kernel's bug with an engine.

transformers looks for them when it imports a model's module, and uses them on a GPU without being asked.
"""

from __future__ import annotations

import sys

PACKAGES = ("apex", "causal_conv1d", "fla", "mamba_ssm", "xielu")


def hide() -> None:
    """Make the packages look as if they were not installed, both to `import` and to `find_spec`."""
    for name in PACKAGES:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]


def reveal() -> None:
    for name in PACKAGES:
        if sys.modules.get(name, name) is None:
            del sys.modules[name]


def imported() -> list[str]:
    return [name for name in PACKAGES if sys.modules.get(name) is not None]
