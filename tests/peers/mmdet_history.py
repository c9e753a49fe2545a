"""Configs as MMDetection spelt them in January 2020, before `roi_head`, `anchor_generator` and `bbox_coder`."""

import pprint

DATA = """
data_root = 'data/coco/'
img_norm_cfg = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], to_rgb=True)
test_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='MultiScaleFlipAug', img_scale=(1333, 800), flip=False, transforms=[
        dict(type='Resize', keep_ratio=True), dict(type='Normalize', **img_norm_cfg), dict(type='Pad', size_divisor=32),
    ]),
]
data = dict(imgs_per_gpu=2, test=dict(ann_file=data_root + 'val.json', pipeline=test_pipeline))
"""


def old_config(config, *, counts_background=False, sample_num=0):
    """Give the source text for one of today's configs."""

    def respelt(value):
        if isinstance(value, list | tuple):
            return list(map(respelt, value))
        if not isinstance(value, dict):
            return value
        old = {key: respelt(own) for key, own in value.items() if key not in ("init_cfg", "with_conv_res")}
        for key, own in (old.pop("anchor_generator", {}) | old.pop("bbox_coder", {})).items():
            if key != "type":
                old[f"anchor_{key}" if key in ("scales", "ratios", "strides") else key] = own
        if "num_classes" in old and old["type"] != "FusedSemanticHead":
            old["num_classes"] += counts_background
        if old.get("type") == "Shared2FCBBoxHead":
            old.update(type="SharedFCBBoxHead", num_fcs=2)
        if old.get("type") == "RoIAlign":
            return {"type": "RoIAlign", "out_size": old["output_size"], "sample_num": sample_num}
        if old.get("type") == "nms":
            return {"type": "nms", "iou_thr": old["iou_threshold"]}
        if old.get("add_extra_convs"):
            old.update(add_extra_convs=True, extra_convs_on_inputs=old["add_extra_convs"] == "on_input")
        return old

    model = respelt(config.model.to_dict())
    model = model.pop("roi_head", {}) | model
    if isinstance(model.get("mask_head"), list):
        model["mask_head"] = model["mask_head"][0]
    del model["data_preprocessor"], model["train_cfg"]
    return f"test_cfg = {model.pop('test_cfg')}\nmodel = {pprint.pformat(model)}\n{DATA}"
