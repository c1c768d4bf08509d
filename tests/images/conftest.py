import pytest

from tests.support.image import Image, build_wheel


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    return build_wheel(tmp_path_factory.mktemp("wheel"))


@pytest.fixture
def image(engine, tmp_path):
    return Image(engine, tmp_path / "image")
