"""What weights remember of the images that they were trained and validated on."""

import dataclasses
import re
from typing import Final, Literal

KEY_BYTES = 6  # of 100,000 keys, one matches a stranger's image by chance once in three billion


@dataclasses.dataclass(frozen=True, repr=False)
class SplitRecord:
    """Keys are in base64, end to end."""

    trained: str  # by this run, and by those that it was fine-tuned from
    held_out: str
    places: tuple[int, ...]  # of the images that the run cut from its training split, for resuming it

    def __post_init__(self) -> None:
        for keys in self.trained, self.held_out:
            if len(keys) % (KEY_BYTES * 4 // 3) or not re.fullmatch("[A-Za-z0-9+/]*", keys):
                raise ValueError(
                    f"the keys of its images are {keys!r:.40}, but must be base64 of {KEY_BYTES} bytes each"
                )


BY_POSITION: Final = "by_position"  # format version 1 recorded nothing, and held out a fixed permutation's first fifth

RecordedSplit = SplitRecord | Literal["by_position"] | None  # None: fastdet did not train them
