"""What a file says of itself is held against its tensors, before anything is built."""

import json

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdet import engine, models
from fastdet.engine.run_folder import RunFolder, State
from fastdet.engine.weights import description_json
from tests.mangling import mangled

MANY_NAMES = list(map(str, range(50_000)))
SIDE, ANCHORS, DETECTIONS = 64, 84, 5
BUILT_IN = {"score_threshold": 0.01, "iou_threshold": 0.65, "class_agnostic": False, "max_detections": DETECTIONS}
IMAGE = np.zeros((SIDE, SIDE, 3), np.uint8)


@pytest.fixture(scope="module")
def detector():
    return models.build("yolox-nano", 2)


@pytest.fixture(scope="module")
def description(detector):
    fields = json.loads(description_json(detector.description))
    fields["preprocessing"]["size"] = [SIDE, SIDE]
    return fields


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged")


@pytest.fixture
def nothing_is_allocated(monkeypatch):
    register = torch.nn.Module.register_parameter

    def checked(module, name, parameter):
        assert parameter is None or parameter.is_meta
        register(module, name, parameter)

    monkeypatch.setattr(torch.nn.Module, "register_parameter", checked)


def write_state(folder, detector, **metadata):
    tensors = {
        f"{group}/{name}": tensor.clone()
        for group in ("weights", "average")
        for name, tensor in detector.state_dict().items()
    }
    (run := RunFolder(folder)).write_state(
        State(tensors, [{"epoch": 1, "AP": 0.5}], "digest", detector.description, None)
    )
    with safetensors.safe_open(run.state, "pt") as file:
        metadata = file.metadata() | metadata
    safetensors.torch.save_file(tensors, run.state, metadata)
    return run


def write_export(path, description, built_in, is_raw):
    """A graph with an export's inputs and outputs, all constant: one object of class 1 on each row."""
    if is_raw:
        shapes = {"regression": 4, "class_logits": 2, "objectness_logits": 1}
        outputs = {name: np.ones((1, ANCHORS, width), np.float32) for name, width in shapes.items()}
    else:
        rows = np.ones((1, DETECTIONS), np.int64)
        boxes = np.float32([[[0, 0, 9, 9]] * DETECTIONS])
        outputs = {
            "boxes": boxes,
            "scores": np.float32(rows),
            "labels": rows,
            "anchor_index": rows,
            "counts": rows[:, 0],
        }
    helper, tensors = onnx.helper, [onnx.numpy_helper.from_array(value, name) for name, value in outputs.items()]
    graph = helper.make_graph(
        [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in tensors],
        "export",
        [helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, ["batch", 3, SIDE, SIDE])],
        [helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims) for tensor in tensors],
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])
    helper.set_model_props(model, {"fastdet": json.dumps(description), "fastdet.postprocess": json.dumps(built_in)})
    onnx.save(model, path)
    return path


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"class_names": MANY_NAMES}, "do not fit yolox-nano of 50000 classes"),
        ({"class_names": MANY_NAMES, "model": "retinanet"}, "do not fit retinanet of 50000 classes"),
        ({"model": "yolox-x"}, "do not fit yolox-x"),
        ({"options": {"width": 10**6, "depth": 10**6}}, "has no option depth, width"),
        ({"options": {"num_classes": 10**5}}, "its options .* are not those of yolox-nano"),
    ],
)
def test_a_large_model_is_refused_before_it_is_built(
    tmp_path, detector, description, nothing_is_allocated, changes, message
):
    text = json.dumps(description | changes)
    safetensors.torch.save_file(detector.state_dict(), tmp_path / "a.safetensors", {"fastdet": text})
    with pytest.raises(ValueError, match=f"cannot load .*{message}"):
        engine.load(tmp_path / "a.safetensors")
    with pytest.raises(ValueError, match=f"cannot resume .*{message}"):
        write_state(tmp_path, detector, fastdet=text).read_state()


@pytest.mark.parametrize(
    ("bias", "message"),
    [
        (torch.zeros(50_000), "do not fit yolox-x of 50000 classes"),
        (torch.zeros(1).expand(50_000), "does not hold a value for each element"),
        (torch.zeros(50_000, device="meta"), "does not hold a value for each element"),
    ],
)
def test_so_is_that_of_a_pickle(tmp_path, nothing_is_allocated, bias, message):
    state = {"backbone.backbone.stem.conv.conv.weight": torch.zeros(80, 12, 3, 3), "head.cls_preds.0.bias": bias}
    torch.save({"model": state}, tmp_path / "a.pth")
    with pytest.raises(ValueError, match=message):
        engine.load(tmp_path / "a.pth")


def test_an_export_must_agree_with_its_graph(tmp_path, description, nothing_is_allocated):
    huge = {"preprocessing": description["preprocessing"] | {"size": [8192, 8192]}}
    for changes, built_in, is_raw, message in (
        ({"class_names": MANY_NAMES}, {}, True, "number of classes as 50000, but its graph has 2"),
        (huge, {}, True, "gives the inputs as .*8192"),
        ({"model": "atss"}, {}, True, "gives the outputs as"),
        ({"model": "yolov1-r18"}, {}, True, "outputs are not those of yolov1-r18"),
        ({"model": "htc"}, BUILT_IN, False, "htc has no export"),
        ({}, {}, False, "gives the outputs as"),
        ({}, BUILT_IN | {"max_detections": 10**5}, False, "number of detections as"),
        ({}, [1], False, "postprocess entry is damaged"),
        ({"class_names": ["only"]}, BUILT_IN, False, "detects more classes than it names"),
    ):
        with pytest.raises(ValueError, match=message):
            engine.Predictor(write_export(tmp_path / "a.onnx", description | changes, built_in, is_raw))(IMAGE)


@pytest.mark.parametrize("history", [[], [{"AP": 0.5}], [{"epoch": 2}], [{"epoch": 1, "AP": 10**400}]])
def test_a_history_that_no_run_could_go_on_from_is_refused(tmp_path, detector, history):
    run = write_state(tmp_path, detector)
    run.write_state(run.read_state()._replace(history=history))
    with pytest.raises(ValueError, match="its history is damaged"):
        run.read_state()


def assert_works_or_is_refused(call, refusal):
    try:
        assert call()
    except ValueError as error:
        assert type(error) is ValueError  # noqa: PT017
        assert str(error).startswith(refusal)  # noqa: PT017


def texts(fields):
    """Of damaged fields, or damaged itself."""
    whole = json.dumps(fields)
    return mangled(fields).map(json.dumps) | st.sampled_from(["", "[" * 10**5, whole[:-9], whole * 2, "9" * 5000])


@settings(max_examples=40)
@given(st.data())
def test_mangled_weights_open_or_are_refused(folder, detector, description, data):
    path = folder / "a.safetensors"
    safetensors.torch.save_file(detector.state_dict(), path, {"fastdet": data.draw(texts(description))})
    assert_works_or_is_refused(lambda: engine.load(path).predict(torch.zeros(1, 3, 20, 20)), "cannot load")


@settings(max_examples=15)
@given(st.data())
def test_a_mangled_state_opens_or_is_refused(folder, detector, description, data):
    notes = {"format_version": 2, "history": [{"epoch": 1, "AP": 0.5}], "data_digest": "digest"}
    key, fields = data.draw(st.sampled_from([("fastdet", description), ("fastdet.state", notes)]))
    assert_works_or_is_refused(
        write_state(folder, detector, **{key: data.draw(texts(fields))}).read_state, "cannot resume"
    )


@settings(max_examples=60)
@given(st.data(), st.booleans())
def test_a_mangled_export_runs_or_is_refused(folder, description, data, is_raw):
    entries = [description, {} if is_raw else BUILT_IN]
    index = data.draw(st.sampled_from([0, 1]))
    entries[index] = data.draw(mangled(entries[index]))
    path = write_export(folder / "a.onnx", *entries, is_raw)
    refusals = "cannot load", f"{path} is damaged", "the file was exported with its NMS built in"
    assert_works_or_is_refused(lambda: [engine.Predictor(path)(IMAGE)], refusals)
