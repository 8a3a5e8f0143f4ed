"""Tells from their names which of a folder's files are for training, and which are held out."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from colo.errors import ColoError

logger = logging.getLogger(__name__)

# In order of preference, where there are several.
VALIDATION_SPLITS = ("validation", "valid", "val", "dev", "eval")
_SPLIT_OF_WORD = {
    **{split: split for split in ("train", *VALIDATION_SPLITS, "test")},
    "training": "train",
    "development": "dev",
    "evaluation": "eval",
    **dict.fromkeys(("testing", "devtest", "heldout", "holdout"), "test"),
}
# Words that say nothing of a file's content, as in `test_set-00000-of-00002`.
_FILLER_WORDS = ("", "set", "data", "dataset", "split", "part", "of")


def _words(name: str) -> list[str]:
    """`Held-Out_set2`, `heldOutSet` and `heldoutset` all give ["heldout"]."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    name = re.sub(r"(h[eo]ld)[^a-z]out", r"\1out", name)
    words = [re.sub(r"(data)?(set)?$", "", word) for word in re.split(r"[^a-z]+", name)]
    return [word for word in words if word not in _FILLER_WORDS]


def _splits_in(name: str) -> list[str]:
    """The splits that a file's or a folder's name mentions, in order."""
    return list(dict.fromkeys(_SPLIT_OF_WORD[word] for word in _words(name) if word in _SPLIT_OF_WORD))


def _split_called(name: str) -> str | None:
    """The split, if the name says that and nothing else."""
    words = _words(name)
    return _SPLIT_OF_WORD.get(words[0]) if len(words) == 1 else None


def _split_of(parts: Sequence[str]) -> str | None:
    """The split of a file, from the names of its folders and its own."""
    called = _split_called(parts[-1].partition(".")[0])
    if called not in (None, "train"):
        return called
    # `train/a_test_of_time.txt` is for training, and a folder called `train_test_split` says nothing.
    for name in parts[:-1]:
        if len(mentioned := _splits_in(name)) == 1:
            return mentioned[0]
    return next(iter(_splits_in(parts[-1])), None)


def _group_by_split(files: Sequence[Path]) -> dict[str | None, list[Path]]:
    """The files under the split that each names, or under None. A folder that holds them all tells none apart."""
    root = os.path.commonpath([file.absolute().parent for file in files])
    groups: dict[str | None, list[Path]] = {}
    for file in files:
        groups.setdefault(_split_of(file.absolute().relative_to(root).parts), []).append(file)
    return groups


def divide_files(files: Sequence[Path]) -> dict[str, list[Path]] | None:
    """The files of each split, if every file names one. A stray "test" in one name does not divide a folder."""
    groups = _group_by_split(files)
    if None in groups or "train" not in groups or len(groups) == 1:
        return None
    return {str(split): paths for split, paths in groups.items()}


def warn_of_held_out_files(name: str, files: Sequence[Path]) -> None:
    """Says so if some of the files that are trained on are named as test or validation data."""
    groups = _group_by_split(files)
    held_out = [paths[0] for split, paths in groups.items() if split not in (None, "train")]
    if not held_out or len(groups) == 1:
        return
    because = f", because {groups[None][0].name} names no split" if None in groups else ""
    logger.warning(
        "%s is trained on whole, %s too%s. If that is test or validation data, move it, or set data.path and "
        "data.val_path to the files.",
        name,
        held_out[0],
        because,
    )


def divide_images(folder: Path, files: Sequence[Path]) -> dict[str, dict[Path, str]]:
    """Each split's images with their classes, from `<class>/<image>` or `<split>/<class>/<image>`."""
    parts = {file: file.relative_to(folder).parts for file in files}
    split_of_top = _image_splits(list(parts.values()))
    splits: dict[str, dict[Path, str]] = {}
    for file, names in parts.items():
        if not split_of_top:
            if len(names) == 1:
                raise ColoError(
                    f"{file} is in no class's folder. Arrange images as {folder}/<class>/<image>, or give a table "
                    "with the columns 'image' and 'label'."
                )
            split, label = "train", names[0]
        else:
            if len(names) < 3 or names[0] not in split_of_top:
                raise ColoError(
                    f"{folder} is divided into splits, but {file} is not at <split>/<class>/<image>. Move it, or set "
                    "data.path to the folder that holds the training classes."
                )
            split, label = split_of_top[names[0]], names[1]
        splits.setdefault(split, {})[file] = label
    return splits


def _image_splits(paths: list[tuple[str, ...]]) -> dict[str, str]:
    """The split that each top-level folder stands for. Empty if those folders are classes."""
    tops = {names[0] for names in paths}
    called = {top: split for top in tops if (split := _split_called(top))}
    mentioned = {top: splits[0] for top in tops if (splits := _splits_in(top))}
    # `seg_train` and `seg_test` are splits if there are classes inside them.
    if len(mentioned) == len(tops) and len(set(mentioned.values())) > 1 and min(map(len, paths)) >= 3:
        return mentioned
    # One folder called "train" among others is a class of vehicle.
    exact_count = sum(top.lower() in _SPLIT_OF_WORD for top in tops)
    has_train_and_another = "train" in called.values() and len(set(called.values())) > 1
    if has_train_and_another or exact_count > 1 or exact_count == len(tops):
        return called
    return {}
