"""Which entry of a set of labels belongs to which image."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from fxquant.cli.labels import path_parts, visible_files
from fxquant.errors import ConfigError
from fxquant.utils.logger import logger

_ROLES = {"images", "labels", "masks", "annotations"}  # The folders in which the two paths usually differ.


class _Name(NamedTuple):
    stem: str
    suffix: str
    folders: tuple[str, ...]  # From the innermost outwards.

    @classmethod
    def of(cls, path: str) -> "_Name":
        *folders, name = path_parts(path)
        file = PurePosixPath(name)
        return cls(file.stem, file.suffix, tuple(each for each in reversed(folders) if each not in _ROLES))


def match(images: Sequence[Path], entries: Sequence[str], source: Path, otherwise: str) -> list[int | None]:
    """Return the position of each image's entry. ``otherwise`` says what becomes of images with none."""
    found = _positions(images, entries, source)
    missing = [image for image, position in zip(images, found, strict=True) if position is None]
    if len(missing) == len(images):
        seen = f"labels such as '{entries[0]}'" if entries else "no labels of the kind that the task needs"
        raise ConfigError(f"'{source}' labels no image, not even '{images[0]}'. It has {seen}. Check --labels.")
    if missing:
        message = "%d of %d images, such as '%s', have no labels in '%s'. They %s."
        logger.warning(message, len(missing), len(images), missing[0], source, otherwise)
    return found


def _positions(images: Sequence[Path], entries: Sequence[str], source: Path) -> list[int | None]:
    """Pair names, without case and suffix. Where the labels mirror an image's folder, only those in it are its own."""
    names, by_stem = [_Name.of(entry) for entry in entries], defaultdict(list)
    for position, name in enumerate(names):
        by_stem[name.stem].append(position)
    mirrored = {name.folders[:depth] for name in names for depth in range(len(name.folders) + 1)}
    claims = defaultdict(list)
    for number, image in enumerate(images):
        own = _Name.of(str(image.absolute()))
        depth = max((n for n in range(len(own.folders) + 1) if own.folders[:n] in mirrored), default=0)
        fits = [n for n in by_stem[own.stem] if names[n].folders[:depth] == own.folders[:depth]]
        fits = fits or [n for n in by_stem[own.stem] if names[n].folders == own.folders[: len(names[n].folders)]]
        fits = [n for n in fits if names[n].suffix == own.suffix] or fits
        if len(fits) > 1:
            raise ConfigError(f"'{source}' has several labels for '{image}': {[entries[n] for n in fits]}. Keep one.")
        for position in fits:
            claims[position].append((depth, number))
    found: list[int | None] = [None] * len(images)
    for position, claimants in claims.items():
        nearest = [number for depth, number in claimants if depth == max(claimants)[0]]
        if len(nearest) > 1:
            raise ConfigError(
                f"'{entries[position]}' fits both '{images[nearest[0]]}' and '{images[nearest[1]]}'. "
                "Give the labels the folders and names of their images."
            )
        found[nearest[0]] = position
    return found


def files_for(images: Sequence[Path], folder: Path, suffix: str, otherwise: str) -> list[Path | None]:
    """Return each image's file in ``folder``, at any depth. No image is its own label."""
    own = {image.absolute() for image in images}
    files = [file for file in visible_files(folder) if file.suffix.lower() == suffix and file.absolute() not in own]
    positions = match(images, [str(file.absolute()) for file in files], folder, otherwise)
    return [None if position is None else files[position] for position in positions]
