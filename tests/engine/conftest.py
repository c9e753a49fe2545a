import shutil

import pytest
import timm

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


@pytest.fixture
def fetched(monkeypatch, tmp_path):
    """Lists the ResNets that would come from the hub, and leaves them random."""
    create, names = timm.create_model, []

    def create_model(name, pretrained, **options):
        names.extend([name] * pretrained)
        return create(name, False, **options)

    monkeypatch.setattr(timm, "create_model", create_model)
    monkeypatch.setattr("fastdet.engine.plots.plot_history", lambda _, path: path.touch())  # it is slow
    yield names
    shutil.rmtree(tmp_path)  # a run's files take 400 MB
