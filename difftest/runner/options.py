"""The options that apply to every case of a run, whichever command or plugin starts it."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    install: bool = False
    """Install missing engines without asking."""
    require_gpu: bool = False
    reuse: bool = False
    """Take traces from the store, and add new ones to it."""
    served: bool = False
    """Also run each engine with its own defaults and no hooks."""
    gated: bool = False
    """Whether a baseline may accept a divergence, as a case's `expect` does."""
    keep_tensors: tuple[str, ...] = ()
    """Globs of the modules whose tensors are saved. An empty one stands for the first divergence."""

    @property
    def flags(self) -> list[str]:
        """The flags that `difftest run` needs, besides the case's flags, to reproduce the result."""
        return ["--served"] if self.served else []
