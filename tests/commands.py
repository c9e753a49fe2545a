"""Running the `fastdet` command in a process of its own, on real photos."""

import json
import subprocess
import sys

WITHOUT_COMPILER = """
import runpy, torch
torch.compiler.set_stance("force_eager")
runpy.run_module("fastdet", run_name="__main__")
"""


def command_line(*arguments, without_compiler=False, **options):
    """`without_compiler` lets a rehearsal take --compile's path without the minutes that compiling takes."""
    program = ["-c", WITHOUT_COMPILER] if without_compiler else ["-m", "fastdet"]
    flags = (f"--{name.replace('_', '-')}={value}" for name, value in options.items())
    return [sys.executable, *program, *map(str, arguments), *flags]


def run_command(*arguments, **options):
    run = subprocess.run(command_line(*arguments, **options), capture_output=True, text=True)
    if run.returncode:
        print(run.stderr)
        raise AssertionError(f"fastdet {arguments[0]} ended with status {run.returncode}: {run.stderr[-200:]}")
    return run


def repeat_photos(photos, folder, **counts):
    """Make a COCO set whose splits have that many links to the labelled photos, which are taken in turn."""
    (path,) = photos.glob("annotations/instances*.json")
    original = json.loads(path.read_bytes())
    objects = {image["id"]: [] for image in original["images"]}
    for item in original["annotations"]:
        objects[item["image_id"]].append(item)
    for split, count in counts.items():
        (folder / split).mkdir(parents=True)
        images, annotations = [], []
        for number in range(count):
            image = original["images"][number % len(original["images"])]
            (folder / split / f"{number}.jpg").symlink_to((photos / "images" / image["file_name"]).resolve())
            images.append(image | {"id": number, "file_name": f"{number}.jpg"})
            for item in objects[image["id"]]:
                annotations.append(item | {"id": len(annotations) + 1, "image_id": number})
        content = {"images": images, "annotations": annotations, "categories": original["categories"]}
        (folder / split / "labels.json").write_text(json.dumps(content))
    return folder
