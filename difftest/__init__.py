"""Load one checkpoint into transformers, vLLM and SGLang, and name the first divergence.

The public interface is the command, the case files, the pytest plugin and ``report.json``.
``__version__`` is the only public Python name.
"""

__version__ = "0.1.0"
