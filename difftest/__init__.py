"""Load one checkpoint into transformers, vLLM and SGLang, and name the first divergence.

The public interface is the command, the case files, the pytest plugin and ``report.json``.
The only public Python names are ``__version__`` and the module ``difftest.api``.
"""

__version__ = "0.1.0"
