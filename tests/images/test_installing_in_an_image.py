"""Installing difftest beside an engine moves none of that engine's packages."""

import pytest

pytestmark = pytest.mark.slow


def test_pip_adds_only_packages_that_the_engine_does_not_have(image, wheel):
    added = image.pip_install("--dry-run", wheel)
    assert {"llm-difftest", "pytest"} <= added
    assert "torch" in image.engines_packages()
    assert added & image.engines_packages() == set()
