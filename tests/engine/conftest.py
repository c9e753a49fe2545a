import pytest

from fastdet import engine


@pytest.fixture(scope="session")
def nano(nano_weights):
    return engine.load(nano_weights)


@pytest.fixture(scope="session")
def photos(real_data):
    """The first is of a kitchen, with many objects."""
    return sorted(real_data("coco_photos/images").iterdir(), key=lambda path: (path.stem != "000000397133", path))
