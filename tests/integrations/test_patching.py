"""What holds for every patch: its report, its undoing, its reach, and its refusals."""

import functools
import importlib
import inspect
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import fastdet
from fastdet import scenes
from fastdet.integrations.recognition import fingerprint
from tests.peers import assigners as peer_assigners
from tests.peers import nms
from tests.peers.frameworks import YOLOXES, peer, using

VERSIONS = {
    "yolox": "pixeltable-yolox 0.4.3",
    "yolox-0.3.0": "Megvii's YOLOX 0.3.0",
    "yolox-main": "Megvii's YOLOX main",
    "bytetrack": "ByteTrack's YOLOX",
    "mmdet": "MMDetection 3.3.0",
    "ultralytics": "Ultralytics 8.4.190",
}
POSTPROCESS = "yolox.utils.boxes.postprocess"


def outputs():
    return nms.yolox_outputs(scenes.generate(images=1, size=64, classes=3, boxes=2))


@pytest.mark.parametrize("name", [*YOLOXES, "mmdet", "ultralytics"])
def test_it_reports_what_it_replaced_and_undo_restores_that(require, name):
    with using(require, name) as framework:
        with fastdet.patch(framework) as first:
            functions = [swap.function for swap in first._installation.swaps.values()]

        def state():
            return [(f.__code__, f.__defaults__, f.__kwdefaults__, set(f.__globals__)) for f in functions]

        before, signatures = state(), list(map(inspect.signature, functions))
        patch = fastdet.patch(framework)
        assert patch.version == VERSIONS[name]
        assert len(patch.replaced) >= 3
        assert all(part in repr(patch) for part in (patch.version, *patch.replaced))
        assert all(now != then for now, then in zip(state(), before, strict=True))
        assert list(map(inspect.signature, functions)) == signatures
        patch.undo()
        assert state() == before


def test_a_function_imported_by_name_follows_both_ways(require):
    postprocess = peer(require, "yolox.utils").postprocess
    with fastdet.patch("yolox") as patch:
        postprocess(outputs(), 3)
        imported_since = importlib.import_module("yolox.utils.boxes").postprocess
    imported_since(outputs(), 3)
    assert patch.calls == {POSTPROCESS: 1}


def test_it_holds_until_every_patch_is_undone(require):
    postprocess = peer(require, "yolox.utils").postprocess
    with fastdet.patch("yolox") as outer:
        with fastdet.patch("yolox") as inner:
            pass
        inner.undo()  # a second time changes nothing
        postprocess(outputs(), 3)
    assert outer.calls == {POSTPROCESS: 1}


def is_served():
    """As a worker sees it, without a call of its own to patch."""
    with torch.profiler.profile() as profile:
        importlib.import_module("yolox.utils").postprocess(outputs(), 3)
    return any(event.name.startswith("fastdet::") for event in profile.events())


def is_served_in_a_worker(start):
    with ProcessPoolExecutor(1, multiprocessing.get_context(start)) as pool:
        return pool.submit(is_served).result()


@pytest.mark.parametrize("start", ["spawn", "forkserver"])
def test_workers_keep_it(require, start):
    peer(require, "yolox")
    with fastdet.patch("yolox"):
        assert is_served_in_a_worker(start)


def test_workers_started_after_undo_do_not(require):
    peer(require, "yolox")
    fastdet.patch("yolox").undo()
    assert not is_served_in_a_worker("spawn")


def test_a_trace_holds_none_of_fastdets_ops(require):
    postprocess = peer(require, "yolox.utils").postprocess
    with fastdet.patch("yolox"), pytest.warns(Warning, match="trace"):
        traced = torch.jit.trace(lambda x: postprocess(x.clone(), 3, 0.0)[0], outputs())
    assert "fastdet::" not in str(traced.inlined_graph)


def test_torch_compile_follows_it_in_and_out(require):
    peer(require, "ultralytics")
    run, _ = peer_assigners.ultralytics(scenes.generate(images=1, size=64, classes=3, boxes=2))

    def ops_of(**options):
        graphs = []
        torch.compiler.reset()
        torch.compile(run, backend=lambda graph, _: graphs.append(graph.code) or graph, **options)()
        return "".join(graphs)

    assert "fastdet" not in ops_of()
    with fastdet.patch("ultralytics"):
        assert "fastdet.task_aligned_assign" in ops_of(fullgraph=True)
    assert "fastdet" not in ops_of()


@pytest.mark.parametrize("framework", ["yolox", "ultralytics"])
def test_another_nms_in_torchvisions_place_is_kept(require, monkeypatch, framework):
    run = getattr(nms, framework)(require, scenes.generate(images=1, size=64, classes=3, boxes=2), 0.0)
    for name in "nms", "batched_nms":
        monkeypatch.setattr(f"torchvision.ops.{name}", lambda boxes, scores, *_: scores.argsort(descending=True)[:2])
    with fastdet.patch(framework):
        assert len(run()[0]) == 2


def wrapped(function):
    @functools.wraps(function)
    def halved(*arguments, **options):
        return function(*arguments, **options) / 2

    return halved


@pytest.mark.parametrize("change", [wrapped, functools.partial, lambda _: None])
@pytest.mark.parametrize(
    ("module", "helper"),
    [
        ("yolox.models.yolo_head", "bboxes_iou"),
        ("ultralytics.utils.tal", "bbox_iou"),
        ("ultralytics.utils.nms", "xywh2xyxy"),
        ("mmdet.models.task_modules.assigners.atss_assigner", "bbox_center_distance"),
    ],
)
def test_a_changed_helper_is_refused_by_name(require, monkeypatch, module, helper, change):
    owner, framework = peer(require, module), module.partition(".")[0]
    monkeypatch.setattr(owner, helper, change(getattr(owner, helper)))
    with pytest.raises(
        fastdet.UnknownVersionError, match=f"patched nothing. It differs from .* in {module}.{helper}. "
    ):
        fastdet.patch(framework)
    monkeypatch.undo()
    fastdet.patch(framework).undo()


def test_only_a_change_of_the_code_changes_a_fingerprint(tmp_path, monkeypatch):
    sources = {
        "plain": "def f(x):\n    return x * 2.5\n",
        "dressed": 'def f(x: float) -> float:\n    """Scale."""\n    # why\n    return (\n        x * 2.5\n    )\n',
        "forked": "def f(x):\n    return x * 1.5\n",
    }
    monkeypatch.syspath_prepend(tmp_path)
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(source)
    plain, dressed, forked = (fingerprint(f"{name}:f") for name in sources)
    for name in sources:
        del sys.modules[name]
    assert plain == dressed != forked


def test_an_unknown_or_missing_framework_is_named(monkeypatch):
    with pytest.raises(ValueError, match="name is 'detectron2'; use one of 'yolox', 'mmdet', 'ultralytics'"):
        fastdet.patch("detectron2")
    monkeypatch.setitem(sys.modules, "ultralytics", None)
    with pytest.raises(ModuleNotFoundError, match="ultralytics"):
        fastdet.patch("ultralytics")
