"""A data set in any format: the one that explains most of it is read, and all else is accounted for."""

import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from fastdet.contract.common import check_choice
from fastdet.data.account import Account, counted
from fastdet.data.dataset import Dataset
from fastdet.data.formats import coco, cvat, labelme, voc, yolo
from fastdet.data.formats.claim import Claim, Evidence
from fastdet.data.formats.yolo_meaning import ROW_KINDS
from fastdet.data.frames import with_true_sizes
from fastdet.data.inventory import Inventory
from fastdet.data.labelled import LabelledData
from fastdet.data.layout import head_of
from fastdet.data.memory import collector_paused
from fastdet.data.pairing import stem_key
from fastdet.data.splits import split_word

# The title of each, and its survey. YOLO's comes last, since it may walk folders outside DATA.
FORMATS: dict[str, tuple[str, Callable[[Evidence], Claim | None]]] = {
    "coco": ("COCO's JSON", coco.survey),
    "voc": ("Pascal VOC's XML", voc.survey),
    "labelme": ("LabelMe's JSON", labelme.survey),
    "cvat": ("CVAT's XML", cvat.survey),
    "yolo": ("YOLO's text", yolo.survey),
}
CLOSE = 0.8  # a format that explains this share of what the best one does is its rival


@collector_paused()
def read_data(data: str | Path, format: str | None = None, *, every_image: bool = False) -> LabelledData:
    """Read every split. What is wrong is in the result's account, unless there is no telling what DATA is.

    `every_image` looks at each one's header, in place of a sample's.
    """
    data = Path(data).expanduser()
    if not data.exists():
        raise FileNotFoundError(f"there is no file or folder {data}")
    if format is not None:
        check_choice("format", format := format.lower(), [*FORMATS, *(f"yolo-{kind}" for kind in ROW_KINDS)])
    wanted, _, rows = (format or "").partition("-")
    evidence = Evidence(inventory := Inventory(data), rows or None)
    claims = {name: claim for name in ([wanted] if wanted else FORMATS) if (claim := FORMATS[name][1](evidence))}
    chosen = _choose(data, inventory, claims, wanted)
    written, account, detail = claims.pop(chosen).read()

    written = {name: with_true_sizes(own, account, every_image=every_image) for name, own in written.items()}
    _report_shared_images(inventory, written, account)
    if not inventory.given or chosen == "yolo":
        _account_for_the_rest(inventory, written, claims, account)
    title = FORMATS[chosen][0] + (f" ({detail})" if detail else "")
    return LabelledData(data, chosen, title, written, account)


def read_for_training(data: str | Path, format: str | None = None) -> tuple[Dataset, Dataset, bool]:
    return read_data(data, format).for_training()


def read_split(data: str | Path, split: str | None = None, format: str | None = None) -> Dataset:
    return read_data(data, format).for_scoring(split)


def _choose(data: Path, inventory: Inventory, claims: dict[str, Claim], wanted: str) -> str:
    if not claims:
        raise ValueError(_what_was_seen(data, inventory, wanted))
    best, *others = sorted(claims, key=lambda name: (claims[name].images, len(claims[name].files)), reverse=True)
    rivals = [name for name in others if claims[name].images >= CLOSE * claims[best].images and claims[name].files]
    if rivals:
        both = (
            f"{FORMATS[name][0]} for {counted(claims[name].images, 'images')}, such as {claims[name].files[0]}"
            for name in (best, *rivals)
        )
        options = " or ".join(f"--format {name}" for name in (best, *rivals))
        raise ValueError(f"{data} has labels in {'; and in '.join(both)}. Pass {options}")
    return best


def _what_was_seen(data: Path, inventory: Inventory, wanted: str) -> str:
    titles = [FORMATS[wanted][0]] if wanted else [title for title, _ in FORMATS.values()]
    known = f"no labels in {', '.join(titles[:-1])}{' or ' * (len(titles) > 1)}{titles[-1]}"
    if inventory.given:
        advice = "; give its folder" if data.suffix.lower() == ".txt" else ""
        return f"{data} has {known}, and begins {_beginning(inventory.given)}{advice}"
    seen = [counted(sum(map(len, inventory.images.values())), "images")]
    for suffix, files in sorted(inventory.labels.items(), key=lambda item: -len(item[1])):
        if files:
            example = sorted(files)[len(files) // 2]
            such_as = f"such as {inventory.relative(example)}, which begins {_beginning(example)}"
            seen.append(f"{counted(len(files), f'{suffix} files')}, {such_as}")
    seen += (counted(count, f"{suffix or 'other'} files") for suffix, count in inventory.other_suffixes.most_common(3))
    seen += (f"{counted(len(paths), what)} passed over ({why})" for (what, why), paths in inventory.passed_over.items())
    return f"{data} has {known}. It has {'; '.join(seen)}"


def _beginning(file: str) -> str:
    return repr(" ".join(head_of(file, 400).decode(errors="replace").split())[:70])


def separate_splits(splits: dict[str, Dataset]) -> dict[str, Dataset]:
    """Give those that are to share no image, if there are several."""
    separate = {name: dataset for name, dataset in splits.items() if "trainval" not in name.lower()}
    return separate if len(separate) > 1 else {}


def _report_shared_images(inventory: Inventory, splits: dict[str, Dataset], account: Account) -> None:
    first: dict[str, tuple[str, str]] = {}
    for name, dataset in separate_splits(splits).items():
        for path in dict.fromkeys(filter(None, dataset.paths)):
            other, other_path = first.setdefault(inventory.real(path), (name, path))
            if other != name:
                alias = f" (as {other_path})" if other_path != path else ""
                account.warn(path, None, "it is in both {}{} and {}, so a score on one flatters", other, alias, name)


def _account_for_the_rest(
    inventory: Inventory, splits: dict[str, Dataset], other_claims: dict[str, Claim], account: Account
) -> None:
    """Give a reason for each file that the format neither used nor spoke of."""
    for (what, reason), paths in inventory.passed_over.items():
        account.leave_out(what, reason, paths)
    for folder, error in inventory.unreadable.items():
        account.leave_out("folders", f"unreadable: {error.strerror}", [folder], is_problem=True)
    for name, claim in other_claims.items():
        account.leave_out(
            "label files", f"in {FORMATS[name][0]}", [own for own in claim.files if own not in account.settled]
        )
    files = (file for own in inventory.labels.values() for file in own if file not in account.settled)
    account.leave_out("files", "not labels of this format", sorted(files))

    used = {path for dataset in splits.values() for path in dataset.paths if path}
    rest = sorted(
        path for own in inventory.images.values() for path in own if path not in used and path not in account.settled
    )
    if rest:
        # Masks and previews have their images' names, but so do other splits' images when all are numbered from 0.
        stems, folders = set(map(stem_key, used)), Counter(map(os.path.dirname, rest))
        twins = Counter(os.path.dirname(path) for path in rest if stem_key(path) in stems)
        in_use = set(map(os.path.dirname, used))
        copies = {
            own
            for own in folders
            if twins[own] == folders[own] and own not in in_use and not split_word(os.path.basename(own))
        }
        account.leave_out(
            "images", "masks, previews or copies of others", (x for x in rest if os.path.dirname(x) in copies)
        )
        account.leave_out(
            "images", "no label is for it", (x for x in rest if os.path.dirname(x) not in copies), is_problem=True
        )
