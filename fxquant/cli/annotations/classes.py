"""The names of classes from a file, and which of a model's classes each class of the labels is."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from pathlib import Path

from ruamel.yaml import YAML, YAMLError

from fxquant.errors import ConfigError
from fxquant.utils.logger import logger

_REMEDY = "Pass --names, a file with the model's classes in order, one in each line, spelt as in the labels."


def read_yaml(path: Path) -> Mapping[str, object]:
    """Return a data set's description, or nothing if the file is no mapping."""
    try:
        content = YAML(typ="safe", pure=True).load(path)
    except (OSError, YAMLError) as error:
        raise ConfigError(f"Cannot read '{path}': {' '.join(str(error).split())}. Check the file.") from error
    return content if isinstance(content, Mapping) else {}


def read_names(path: Path) -> dict[int, str]:
    """Return the classes of a text file with one in each line, or those under ``names`` in a YAML file."""
    try:
        if path.suffix.lower() in (".yaml", ".yml"):
            names = read_yaml(path).get("names")
        else:
            names = path.read_text("utf-8-sig").rstrip().splitlines()
        pairs = names.items() if isinstance(names, Mapping) else enumerate(names if isinstance(names, list) else ())
        found = {int(index): str(name).strip() for index, name in pairs}
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"Cannot read class names from '{path}' ({error}). Check it, and save it as UTF-8."
        ) from error
    if not found or not all(found.values()):
        raise ConfigError(f"'{path}' must have a class in each line, with no empty lines between, or a key 'names'.")
    return found


def by_name(theirs: Mapping[int, str], ours: Mapping[int, str]) -> dict[int, int]:
    """Return the model's index for each id of the labels whose name it has: once, or under that same number."""
    indices: dict[str, list[int]] = {}
    for index, name in ours.items():
        indices.setdefault(_plain(name), []).append(index)
    found = {key: indices.get(_plain(name), []) for key, name in theirs.items()}
    return {key: key if key in each else each[0] for key, each in found.items() if len(each) == 1 or key in each}


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name)).casefold()


def class_indices(
    theirs: Mapping[int, str], used: Collection[int], ours: Mapping[int, str], classes: int | None, source: Path
) -> dict[int, int]:
    """Return the model's index for each id that is ``used``: by name, or else by number where that is sure."""
    named, ids = by_name(theirs, ours), sorted(theirs)
    if named.keys() >= set(used):
        return named
    count = classes or len(ours) or None
    if count == len(ids) or (count is None and ids == list(range(len(ids)))):
        numbered, how = {key: index for index, key in enumerate(ids)}, "in the order of their ids"
    elif count == ids[-1] + 1:
        numbered, how = {key: key for key in ids}, "with their ids as indices"
    else:
        numbered, how = {}, ""
    # Where some are spelt otherwise, the rest must bear the numbers out.
    if numbered and (not ours or (named and named.items() <= numbered.items())):
        logger.info("The %d classes of '%s' are taken as the model's, %s.", len(ids), source, how)
        return numbered
    if ours:
        unknown = [theirs[key] for key in sorted(set(used) - named.keys())]
        raise ConfigError(
            f"'{source}' has classes that the model does not name, such as {unknown[:3]}. "
            f"{_REMEDY} Or remove those labels."
        )
    has = f"its {count} classes" if count else "its classes"
    raise ConfigError(
        f"'{source}' has {len(ids)} classes with ids from {ids[0]} to {ids[-1]}, and the model does not name {has}. "
        + _REMEDY
    )
