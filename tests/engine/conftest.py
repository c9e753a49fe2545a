import pytest

from fastdet import engine
from tests.data import shapes


@pytest.fixture(scope="session")
def nano(nano_weights):
    return engine.load(nano_weights)


@pytest.fixture(scope="session")
def photos(real_data):
    """The first is of a kitchen, with many objects."""
    return sorted(real_data("coco_photos/images").iterdir(), key=lambda path: (path.stem != "000000397133", path))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    shapes.coco(folder := tmp_path_factory.mktemp("data"), list(map(shapes.rows_of, range(4))), "train")
    shapes.coco(folder, list(map(shapes.rows_of, range(3))), "val")
    return folder
