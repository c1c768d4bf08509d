"""`pytest cases/` needs nothing from this file: difftest's plugin loads by its entry point, here as anywhere."""

pytest_plugins = ["pytester"]
