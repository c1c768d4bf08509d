"""The engines' GPU environments resolve on the real package index, to exactly their pins. Nothing is installed."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest

from difftest.environments.recipe import recipe_for
from difftest.environments.resolve import install_arguments
from difftest.environments.uv_process import Uv

pytestmark = pytest.mark.slow

# The index that the pins were made with lacks the releases of these that SGLang needs. docs/environments.md has them.
UNPINNED = {
    "vllm": (),
    "sglang": (
        *("sgl-deep-ep", "sgl-deep-gemm", "sgl-deepseek-recipe", "sgl-fa3", "sgl-flash-mla", "sglang-kernel"),
        *("tml-renderers", "nccl-extensions"),
    ),
}


def test_the_gpu_environment_resolves_to_its_pins(engine, tmp_path):
    recipe = replace(recipe_for(engine, None, [], gpu=True), left_out=UNPINNED[engine])
    install_arguments(recipe, Uv(engine, tmp_path / "uv.log", print), Path(sys.executable), tmp_path)
    resolved = set((tmp_path / "constraints.txt").read_text().split())
    assert resolved == {pin.split()[0] for pin in recipe.pins}
    assert any(pin.startswith("flashinfer-python==") for pin in resolved)
