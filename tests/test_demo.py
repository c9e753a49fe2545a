import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fastdet
from fastdet import backends, demo, scenes
from fastdet.demo import cases, command


@pytest.fixture(autouse=True)
def _time_one_call(monkeypatch):
    monkeypatch.setattr(command, "TIMING_SECONDS", 0)


@pytest.fixture
def arrays():
    return dict(zip(scenes.NPZ_ARRAYS, scenes.generate(images=2, size=96, boxes=4), strict=True))


def run(path, capsys, *flags):
    with pytest.raises(SystemExit) as stop:
        demo.main([*flags, str(path)])
    return stop.value.code, "".join(capsys.readouterr())


def test_it_reports_the_build_the_check_and_the_speed_up(arrays, tmp_path, capsys):
    np.savez(tmp_path / "scene.npz", **arrays)
    status, text = run(tmp_path / "scene.npz", capsys)
    assert status == 0
    for part in (
        "built for: baseline",
        "2 images, 189 anchors, 80 classes, 8 boxes",
        "equals the reference;",
        "x faster",
    ):
        assert part in text


def test_it_fails_on_a_wrong_result(arrays, tmp_path, capsys, monkeypatch):
    np.savez(tmp_path / "scene.npz", **arrays)
    assign = fastdet.simota_assign
    monkeypatch.setattr(fastdet, "simota_assign", lambda *scene, **options: assign(*scene, topk=2, **options))
    status, text = run(tmp_path / "scene.npz", capsys)
    assert status == 1
    assert "WRONG" in text


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path, arrays: None, "No such file"),
        (lambda path, arrays: path.write_text("boxes"), "not a zip file"),
        (lambda path, arrays: np.savez(path, anchors=arrays["anchors"]), "no array named pred_boxes, cls_logits"),
        (lambda path, arrays: np.savez(path, **arrays | {"anchors": np.ones((5, 3))}), "anchors has 5"),
        (lambda path, arrays: np.savez(path, **arrays | {"anchors": np.array([print])}), "allow_pickle=False"),
    ],
)
def test_a_bad_file_is_named(arrays, tmp_path, capsys, write, cause):
    write(tmp_path / "scene.npz", arrays)
    status, text = run(tmp_path / "scene.npz", capsys)
    assert status == 2
    assert "scene.npz" in text
    assert cause in text


@pytest.fixture
def small_scene(tmp_path):
    """One image, without a batch dimension."""
    scene = scenes.generate(images=1, size=64, classes=3, boxes=3)
    fields = (field if field is scene.anchors else field[0] for field in scene)
    np.savez(tmp_path / "scene.npz", **dict(zip(scenes.NPZ_ARRAYS, fields, strict=True)))
    return tmp_path / "scene.npz"


def test_all_passes_on_every_back_end(backend, small_scene, capsys):
    status, text = run(small_scene, capsys, "--all")
    assert status == 0, text
    assert "postprocess uncapped" in text


def test_all_leaves_out_no_op():
    seen = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            seen.add(op.name())
            return op(*arguments, **options or {})

    every_case = list(cases.all_cases(scenes.generate(images=1, size=32, classes=2, boxes=2)))
    with Recorder():
        for case in every_case:
            case.op(*case.tensors)
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("fastdet::")}
    assert "fastdet::nms" in registered
    assert registered - seen == set()
    assert set(fastdet.reference.__all__) - {case.title.split()[0] for case in every_case} == {"anchor_grid"}


class Faulty:
    """A back end that spoils one of a kernel's outputs."""

    def __init__(self, backend, kernel, field, spoil):
        self.backend, self.kernel, self.field, self.spoil = backend, kernel, field, spoil

    def __getattr__(self, name):
        def run(*fields):
            getattr(self.backend, name)(*fields)
            self.spoil(fields[self.field])

        return run if name == self.kernel else getattr(self.backend, name)


def one_ulp_up(values):
    values.copy_(values.nextafter(values + 1))


def crash(_):
    raise RuntimeError("an illegal memory access")


@pytest.mark.parametrize(
    ("kernel", "field", "spoil", "failure"),
    [
        ("box_iou", -1, one_ulp_up, "box_iou giou"),
        ("box_iou_backward", -1, lambda gradient: gradient.mul_(1.001), "box_iou ciou, gradients"),
        ("focal_loss_backward", -1, lambda gradient: gradient.mul_(1.001), "focal_loss, gradients"),
        ("task_aligned_assign", -1, lambda score: score.mul_(1.01), "task_aligned_assign"),
        ("nms", -1, lambda count: count.sub_(1), "batched_nms"),
        ("soft_nms", -2, lambda scores: scores.mul_(1.00001), "soft_nms linear"),
        ("write_detections", -3, one_ulp_up, "postprocess"),
        ("atss_assign", -1, crash, "atss_assign"),
    ],
)
def test_all_catches_a_faulty_kernel(small_scene, capsys, use_kernels, kernel, field, spoil, failure):
    use_kernels("cpu", Faulty(backends.BACKENDS["cpu"], kernel, field, spoil))
    status, text = run(small_scene, capsys, "--all")
    assert status == 1
    assert f"failed: {failure} on cpu\n" in text
    assert "failed: simota" not in text


def test_all_fails_beside_a_gpu_that_runs_no_kernels(small_scene, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.delitem(backends.BACKENDS, "cuda", raising=False)
    for flags, expected_status in (["--all"], 1), ([], 0):
        status, text = run(small_scene, capsys, *flags)
        assert status == expected_status
        assert "cuda:0 runs the reference, not the kernels: it was built without nvcc" in text


def test_all_fails_beside_a_gpu_that_torch_cannot_use(small_scene, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "_device_count_nvml", lambda: 1)
    status, text = run(small_scene, capsys, "--all")
    assert status == 1
    assert "has an NVIDIA GPU that torch" in text
