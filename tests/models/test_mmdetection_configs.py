"""What is read from an MMDetection checkpoint's tensors and from its config, of any age."""

import copy
import functools

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdet import engine
from fastdet.data.images import letterbox
from fastdet.models import Preprocessing
from fastdet.models.detector import check_fit
from fastdet.models.mmdet_config import read_config
from fastdet.models.mmdet_weights import convert
from fastdet.models.restoring import skeleton
from tests.inputs import assert_identical, in_order_of
from tests.mangling import mangled
from tests.peers import one_stage, two_stage
from tests.peers.frameworks import peer
from tests.peers.mmdet_history import old_config

YOLOXES = {f"yolox-{name}": f"yolox/yolox_{name}_8xb8-300e_coco" for name in ("nano", "tiny", "s", "m", "l", "x")}
CONFIGS = one_stage.CONFIGS | two_stage.CONFIGS | YOLOXES
MEAN = 104, 116, 124


@pytest.fixture(autouse=True)
def mmdet(require):
    return peer(require, "mmdet")


def config_of(name, **changes):
    config = copy.deepcopy(_config_of(name))
    config.merge_from_dict(changes)
    return config


_config_of = functools.cache(lambda name: one_stage.config_of(CONFIGS.get(name, name)))


def model_of(config):
    from mmdet.registry import MODELS

    return MODELS.build(copy.deepcopy(config.model))


@functools.cache
def state_of(name):
    """Of shapes alone."""
    from mmdet.registry import MODELS

    settings = config_of(name).model
    settings.update(data_preprocessor=None, train_cfg=None)
    with torch.device("meta"):
        return MODELS.build(settings).state_dict()


def converted(name, source=None, state=None, **meta):
    found = convert(state or state_of(name), {"cfg": source or config_of(name).pretty_text, **meta})
    check_fit(skeleton(found.model, found.classes, found.options), found.tensors)
    return found._replace(tensors=None)


@pytest.mark.parametrize("name", [*two_stage.CONFIGS, "retinanet", "ghm", "foveabox", "atss"])
def test_a_config_of_january_2020_gives_what_todays_does(name):
    old = converted(name, old_config(config_of(name)), mmdet_version="1.0rc1+5f9f470")
    assert old == converted(name)
    assert (old.model, old.classes, old.options["backbone"], old.notes) == (name, 80, "resnet50", [])
    assert old.settings["preprocessing"] == Preprocessing((800, 1333), MEAN, turns=True)


def test_what_else_the_files_of_that_date_may_hold():
    source, state = old_config(config_of("htc"), sample_num=2), state_of("htc")
    unused = {key.replace(".1.", ".0."): own for key, own in state.items() if "mask_head.1.conv_res" in key}
    flat = {key.removeprefix("roi_head."): own for key, own in (state | unused).items()}
    found = converted("htc", source, flat, mmdet_version="1.0rc1")
    assert (found.model, found.options["semantic"], len(found.notes)) == ("htc", "stuff", 1)
    assert "sample_num" in found.notes[0]

    source = old_config(config_of("htc"), counts_background=True)
    assert "taken for a model of 2.0" in converted("htc", source, mmdet_version="1.0rc1+5f9f470").notes[0]


@pytest.mark.parametrize("version", ["0.6.0+53c647e", "1.0rc1+5f9f470", "1.2.0", None])
@pytest.mark.parametrize("name", ["retinanet", "atss", "foveabox", "cascade-rcnn"])
def test_a_model_of_1_x_is_refused(name, version):
    state = {key.removeprefix("roi_head."): own for key, own in state_of(name).items()}
    with pytest.raises(ValueError, match=r"trained by MMDetection 1\.x"):
        converted(name, old_config(config_of(name), counts_background=True), state, mmdet_version=version)


def test_so_is_one_that_was_upgraded_or_has_only_its_tensors_to_show_it():
    with pytest.raises(ValueError, match=r"trained by MMDetection 1\.x"):
        converted("mask-rcnn", old_config(config_of("mask-rcnn"), counts_background=True), mmdet_version="1.1.0")
    with pytest.raises(ValueError, match=r"trained by MMDetection 1\.x"):
        convert(state_of("faster-rcnn") | {"roi_head.bbox_head.fc_reg.bias": torch.zeros(4 * 81)}, None)


@pytest.mark.parametrize(
    ("name", "variant", "message"),
    [
        ("retinanet", "retinanet/retinanet_x101-32x4d_fpn_1x_coco", "its backbone.type is 'ResNeXt', not 'ResNet'"),
        ("vfnet", "vfnet/vfnet_r50-mdconv-c3-c5_fpn_ms-2x_coco", "its bbox_head.dcn_on_last_conv is True"),
        ("foveabox", "foveabox/fovea_r50_fpn_gn-head-align_4xb4-2x_coco", "its bbox_head.norm_cfg is .*GN"),
        ("retinanet", "legacy_1.x/retinanet_r50_fpn_1x_coco_v1", "its bbox_head.bbox_coder.type is 'LegacyDelta"),
        ("retinanet", "free_anchor/freeanchor_r50_fpn_1x_coco", "its bbox_head.bbox_coder.target_stds is"),
        ("atss", "paa/paa_r50_fpn_1x_coco", "its bbox_head.type is 'PAAHead'"),
        ("faster-rcnn", "legacy_1.x/faster-rcnn_r50_fpn_1x_coco_v1", "its rpn_head.anchor_generator.type is 'Legacy"),
        ("htc", "scnet/scnet_r50_fpn_1x_coco", "its roi_head.type is 'SCNetRoIHead'"),
        ("faster-rcnn", "faster_rcnn/faster-rcnn_r50-caffe_c4-1x_coco", "its rpn_head.anchor_generator.scales is"),
        ("mask-rcnn", "gn/mask-rcnn_r50_fpn_gn-all_2x_coco", "its roi_head.bbox_head.type is 'Shared4Conv1FCBBoxHead'"),
        ("faster-rcnn", "groie/faste-rcnn_r50_fpn_groie_1x_coco", "bbox_roi_extractor.type is 'GenericRoIExtractor'"),
        ("faster-rcnn", "dcn/faster-rcnn_r50_fpn_dpool_1x_coco", "bbox_roi_extractor.roi_layer.type is 'DeformRoI"),
        ("faster-rcnn", "dcn/faster-rcnn_r50-dconv-c3-c5_fpn_1x_coco", "its backbone.dcn is .*DCN"),
        ("gfl/gfl_r50_fpn_1x_coco", "gfl/gfl_r50_fpn_1x_coco", "MMDetection's GFL with GFLHead, but its tensors"),
    ],
)
def test_a_variant_that_we_lack_is_named(name, variant, message):
    with pytest.raises(ValueError, match=message):
        converted(name, config_of(variant).pretty_text)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("retinanet", "bbox_head.anchor_generator.scales", [2, 4, 8]),
        ("retinanet", "bbox_head.anchor_generator.base_sizes", [4, 8, 16, 32, 64]),
        ("faster-rcnn", "rpn_head.anchor_generator.ratios", [0.25, 1, 4]),
        ("faster-rcnn", "roi_head.bbox_head.bbox_coder.target_stds", [1, 1, 1, 1]),
        ("faster-rcnn", "neck.start_level", 1),
    ],
)
def test_settings_of_a_users_own_are_refused_in_either_spelling(name, key, value):
    config = config_of(name, **{f"model.{key}": value})
    for source in config.pretty_text, old_config(config).replace("'base_sizes'", "'anchor_base_sizes'"):
        with pytest.raises(ValueError, match=f"its {key} is"):
            converted(name, source)


CONCATENATED = """
/home/someone/configs/_base_/models/retinanet_r50_fpn.py
model = dict(type='RetinaNet', backbone=dict(type='ResNet', depth=50, style='pytorch'),
             neck=dict(type='FPN', start_level=1, add_extra_convs=True),
             bbox_head=dict(type='mmdet.RetinaHead', anchor_ratios=[0.5, 1.0, 2.0], target_stds=[1., 1., 1., 1.]))
test_cfg = dict(score_thr=0.2, nms=dict(type='nms', iou_thr=0.45))
img_norm_cfg = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], to_rgb=True)
data = dict(test=dict(ann_file=data_root + 'val.json', img_scale=(1333, 800), img_norm_cfg=img_norm_cfg))
./configs/retinanet/retinanet_r18_caffe_fpn_1x_coco.py
model = dict(backbone=dict(depth=18))
img_norm_cfg = dict(mean=[100, 110, 120], std=[1.0, 1.0, 1.0], to_rgb=False)
data = dict(test=dict(img_scale=(320, 320), img_norm_cfg=img_norm_cfg))
work_dir = __import__('os').mkdir({marker!r})
"""


def small(name, **changes):
    changes |= {"model.backbone.depth": 18, "model.neck.in_channels": [64, 128, 256, 512]}
    return config_of(name, **changes, **{"model.bbox_head.num_classes": 2})


def test_a_config_after_those_that_it_inherits_from_is_read_and_never_run(tmp_path, caplog):
    state = {key: own for key, own in model_of(small("retinanet")).state_dict().items() if "num_batches" not in key}
    meta = {"config": CONCATENATED.format(marker=str(tmp_path / "ran")), "CLASSES": ("a", "b")}
    torch.save({"state_dict": state, "meta": meta}, path := tmp_path / "a.pth", _use_new_zipfile_serialization=False)
    ours = engine.load(path)
    found = ours.description
    assert (found.class_names, found.score_threshold, found.iou_threshold) == (("a", "b"), 0.2, 0.45)
    assert found.preprocessing == Preprocessing((320, 320), (100, 110, 120))
    assert ours.backbone.mean.flatten().tolist() == [120, 110, 100]
    assert ours.padded(torch.zeros(1, 3, 20, 20))[0, :, -1, -1].tolist() == [100, 110, 120]
    assert not (tmp_path / "ran").exists()
    assert not caplog.text

    engine.save(ours, tmp_path / "a.safetensors")
    again = engine.load(tmp_path / "a.safetensors")
    assert again.description == found
    assert_identical(again.state_dict(), ours.state_dict())


RESIZE = {"type": "Resize", "scale": (160, 96), "keep_ratio": True}


@pytest.mark.parametrize(
    ("steps", "preprocessor"),
    [
        ([RESIZE], {}),
        ([RESIZE], {"mean": [103.53, 116.28, 123.675], "std": [57, 58, 59], "bgr_to_rgb": False, "pad_value": 1}),
        ([RESIZE, {"type": "Pad", "size": (160, 96)}], {}),
        ([RESIZE, {"type": "Pad", "size": (160, 96), "pad_val": {"img": (10, 90, 200)}}], {}),
    ],
)
def test_the_network_gets_the_pixels_that_mmdetection_gives_it(tmp_path, steps, preprocessor):
    from mmdet.registry import MODELS, TRANSFORMS

    image = cv2.resize(np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8), (300, 240))
    config = config_of(
        "retinanet", **{"test_dataloader.dataset.pipeline": steps, "model.data_preprocessor": preprocessor}
    )
    sample = {"img": image}
    for step in steps:
        sample = TRANSFORMS.build(step)(sample)
    inputs = {"inputs": [torch.from_numpy(sample["img"]).permute(2, 0, 1)], "data_samples": None}
    expected = MODELS.build(config.model.data_preprocessor)(inputs)["inputs"][0]
    if not config.model.data_preprocessor.bgr_to_rgb:
        expected = expected.flip(0)

    found = convert(state_of("retinanet"), {"cfg": config.pretty_text})
    preprocessing = found.settings["preprocessing"]
    letterbox(image, canvas := np.empty((*preprocessing.size, 3), np.uint8), preprocessing.fill)
    pixels = torch.from_numpy(canvas).permute(2, 0, 1).flip(0)
    ours = (pixels - found.tensors["backbone.mean"]) / found.tensors["backbone.std"]
    assert (preprocessing.size, expected.shape[1]) == ((96, 160), 96)
    assert expected.shape[2] >= 128  # the image takes 120
    torch.testing.assert_close(ours[..., : expected.shape[2]], expected, rtol=0, atol=0.5 / 57)  # the fill is rounded


@pytest.mark.parametrize(
    ("changes", "size", "note"),
    [
        ([{"type": "Resize", "scale": (320, 320), "keep_ratio": True}], (320, 320), None),
        ([{"type": "FixScaleResize", "scale": (320, 320)}], (320, 320), None),
        ([{"type": "Resize", "scale": (640, 320)}], (320, 640), "stretches"),
        ([{"type": "Resize", "scale": (600, 10**5), "keep_ratio": True}], (600, 2400), ""),
        ([{"type": "RandomResize", "scale": [(320, 320), (512, 512)], "keep_ratio": True}], (512, 512), None),
        ([{"type": "LoadImageFromFile"}], (1024, 1024), "gives no image size"),
    ],
)
def test_the_size_and_what_is_said_of_it(changes, size, note):
    source = f"model = {config_of('retinanet').model.to_dict()}\ntest_pipeline = {changes}"
    found = converted("retinanet", source)
    assert found.settings["preprocessing"].size == size
    assert [note in own for own in found.notes] == [True] * bool(note)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "it is a cascade-rcnn, but lacks MMDetection's config"),
        ("model = 3", "lacks MMDetection's config"),
        ("_base_ = './htc.py'\nmodel = dict(backbone=dict(depth=101))", "lacks MMDetection's config"),
        ("model = dict(backbone=dict(type='ResNet'))\nmodel['backbone']['style'] = 'caffe'", "lacks MMDetection's"),
        ("model = (", "cannot be read"),
        ("model = '\0'", "cannot be read"),
        ("a = [1]\n" + "a = [a, a]\n" * 99, "expand to more than"),
        ("a = [1]\n" + "a = [[[[[[[[a]]]]]]]]\n" * 200, "cannot be read"),
    ],
    ids=range(8),
)
def test_a_config_that_says_too_little_is_refused(source, message):
    with pytest.raises(ValueError, match=message):
        convert(state_of("cascade-rcnn"), {"cfg": source})


@functools.cache
def plain_config(name, is_old):
    config = read_config(old_config(config_of(name)) if is_old else config_of(name).pretty_text)
    config["model"].pop("train_cfg", None)
    return {key: config[key] for key in ("model", "test_cfg", "data", "test_dataloader") if key in config}


@settings(max_examples=100)
@given(st.data(), st.sampled_from([("htc", True), ("htc", False), ("fcos", False), ("yolox-nano", False)]))
def test_a_mangled_config_is_read_or_refused(data, kind):
    meta = {"cfg": plain_config(*kind), "mmdet_version": "1.0rc1", "dataset_meta": {"classes": ["a"]}}
    meta = data.draw(mangled(meta))
    if isinstance(meta, dict) and isinstance(meta.get("cfg"), dict):
        meta["cfg"] = "\n".join(f"{key} = {value!a}" for key, value in meta["cfg"].items())
    try:
        assert convert(state_of(kind[0]), meta).model == kind[0]
    except ValueError as error:
        assert "its tensors" not in str(error)  # noqa: PT017


@pytest.mark.parametrize("name", YOLOXES)
def test_every_yolox_fits(name):
    state = state_of(name) | {"ema_backbone_stem_conv_conv_weight": torch.zeros(1)}
    found, side = converted(name, state=state), 416 if name in ("yolox-nano", "yolox-tiny") else 640
    assert (found.model, found.options, found.notes) == (name, {}, [])
    assert found.settings == {
        "preprocessing": Preprocessing((side, side)),
        "score_threshold": 0.01,
        "iou_threshold": 0.65,
    }


def with_activation(parts=("backbone", "neck", "bbox_head"), **settings):
    return {f"model.{part}.act_cfg": settings for part in parts}


NORMALISING = {"mean": [100, 110, 120], "std": [50, 60, 70]}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("yolox-nano", {}),
        ("yolox-tiny", {}),
        ("yolox-nano", {"model.data_preprocessor.bgr_to_rgb": True}),
        ("yolox-nano", {"model.data_preprocessor": NORMALISING, **with_activation(type="ReLU")}),
        (
            "yolox-nano",
            {
                "model.data_preprocessor": NORMALISING | {"bgr_to_rgb": True},
                **with_activation(type="LeakyReLU", negative_slope=0.1),
            },
        ),
    ],
)
@torch.no_grad()
def test_a_yoloxs_detections_are_mmdetections(tmp_path, name, changes):
    from mmdet.structures import DetDataSample

    theirs = model_of(config := config_of(name, **changes, **{"model.bbox_head.num_classes": 3}))
    images = torch.randint(256, (2, 3, 96, 128), dtype=torch.uint8)
    samples = [DetDataSample(metainfo={"img_shape": (96, 128), "scale_factor": (1.0, 1.0)}) for _ in images]
    inputs = theirs.data_preprocessor({"inputs": list(images), "data_samples": samples})
    for norm in theirs.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1.0
            norm.weight.uniform_(0.3, 0.8), norm.bias.normal_(0.5, 0.2)
    theirs(inputs["inputs"])  # which sets the batch norms' statistics
    torch.save({"state_dict": theirs.state_dict(), "meta": {"cfg": config.pretty_text}}, tmp_path / "a.pth")

    found = engine.load(tmp_path / "a.pth").predict(images).unpadded()
    for own, sample in zip(found, theirs.eval()(**inputs, mode="predict"), strict=True):
        expected = sample.pred_instances
        ours, expected = (
            torch.column_stack(own[:3]),
            torch.column_stack([expected.bboxes, expected.scores, expected.labels]),
        )
        assert len(expected) > 100
        torch.testing.assert_close(ours, expected[in_order_of(ours, expected)], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (with_activation(type="HSwish"), "its backbone.act_cfg is .*HSwish"),
        (with_activation(type="LeakyReLU"), "its backbone.act_cfg.negative_slope is 0.01, not 0.1"),
        (with_activation(["neck"], type="ReLU"), "mix the activations relu, silu"),
        ({"model.neck.norm_cfg": {"_delete_": True, "type": "SyncBN"}}, "its neck.norm_cfg.eps is 1e-05"),
        ({"model.backbone.spp_kernal_sizes": (3, 5, 7)}, "its backbone.spp_kernal_sizes is"),
    ],
)
def test_a_yolox_that_we_lack_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        converted("yolox-nano", config_of("yolox-nano", **changes).pretty_text)
