import json


def labels(**changes):
    """Two images, and a dog and a cat whose ids are out of order."""
    return {
        "images": [{"id": id_, "file_name": f"{id_}.png", "width": 64, "height": 48} for id_ in (2, 1)],
        "categories": [{"id": 7, "name": "dog"}, {"id": 3, "name": "cat"}],
        "annotations": [
            {"id": 0, "image_id": 1, "category_id": 7, "bbox": [1, 2, 30, 40]},
            {"id": 1, "image_id": 2, "category_id": 3, "bbox": [5, 5, 10, 10]},
        ],
    } | changes


def write(path, content, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content), encoding)
    return path
