"""The class index of each image, from a CSV file or from the folders that they lie in."""

import csv
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from fxquant.cli.images import SUFFIXES
from fxquant.errors import ConfigError
from fxquant.utils.logger import logger

_LABEL_WORDS = {"label", "labels", "class", "target", "category"}
_FILLERS = {"id", "idx", "index", "number", "no", "nr", "true", "gt", "image", "img"}  # As in "class_id".
# pandas may write 3.0, and numpy 3.0e+00. But 1.000 is a thousand in much of the world.
_INDEX = r"\d+(\.0|(\.\d+)?[eE]\+?\d+)?"


def read_labels(source: str, folder: Path, files: list[Path]) -> list[int]:
    if source == "folders":
        return _of_folders(folder, files)
    by_name = defaultdict(list)
    for name, label in _rows(source):
        parts = path_parts(name)
        by_name[parts[-1]].append((parts, label))
    paths = [path_parts(str(file.absolute())) for file in files]
    namesakes, labels = Counter(own[-1] for own in paths), []
    taken: dict[object, Path] = {}
    for file, own in zip(files, paths, strict=True):
        rows = by_name[own[-1]]
        # The folders in the file matter only between images of one name.
        rows = [row for row in rows if len(rows) == namesakes[own[-1]] == 1 or own[-len(row[0]) :] == row[0]]
        found = {label for _, label in rows}
        if len(found) != 1:
            raise ConfigError(f"'{source}' has {'several labels' if found else 'no label'} for '{file}'. Give it one.")
        if (other := taken.setdefault(max((parts for parts, _ in rows), key=len), file)) != file:
            raise ConfigError(f"One row of '{source}' fits both '{other}' and '{file}'. Give their folders too.")
        labels.append(found.pop())
    return labels


def _of_folders(folder: Path, files: list[Path]) -> list[int]:
    tops = [file.relative_to(folder).parts[0] for file in files if file.parent != folder]
    if len(tops) < len(files):
        raise ConfigError(f"With --labels folders, every image must lie in a class folder inside '{folder}'.")
    classes = sorted(each.name for each in folder.iterdir() if each.is_dir() and not is_hidden(each.name))
    index = {name: number for number, name in enumerate(classes)}  # As torchvision's ImageFolder counts them.
    if all(map(str.isdecimal, classes)) and (moved := [name for name in classes if int(name) != index[name]]):
        logger.warning(
            "In sorted order, the folder %r is class %d. If the names are class indices, give a CSV file instead.",
            moved[0],
            index[moved[0]],
        )
    return [index[name] for name in tops]


def visible_files(folder: Path) -> Iterator[Path]:
    """Yield the files at any depth that are not hidden. Links are followed, to each folder once."""
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        folders[:] = [] if real in seen else sorted(name for name in folders if not is_hidden(name))
        yield from (Path(parent, name) for name in sorted(names) if name[0] != "." and real not in seen)
        seen.add(real)


def is_hidden(folder: str) -> bool:
    """Return whether a folder's name marks it as the system's: "@eaDir" and "__MACOSX" hold thumbnails."""
    return folder.startswith((".", "@", "__MACOSX"))


def path_parts(name: str) -> tuple[str, ...]:
    """Return the folders and the name of a path from any system, in one case."""
    return PurePosixPath(unicodedata.normalize("NFC", name.strip()).replace("\\", "/").casefold()).parts or ("",)


def _rows(source: str) -> list[tuple[str, int]]:
    remedy = "Save it as UTF-8 CSV, with an image's file name and a class index in each row."
    try:
        lines = [line for line in Path(source).read_text("utf-8-sig").splitlines() if line.strip(",;\t ")]
        tables = [list(csv.reader(lines, delimiter=each, skipinitialspace=True)) for each in "\t;, "]
    except (OSError, UnicodeError, csv.Error) as error:
        raise ConfigError(f"Cannot read labels from '{source}' ({error}). {remedy}") from error
    # The delimiter is the one that most often parts an image's name from other cells.
    rows = max(tables, key=lambda table: sum(map(_is_entry, table)))
    if (start := next((n for n, row in enumerate(rows) if _is_entry(row)), None)) is None:
        cause = "no row has both a file name with its suffix and a label" if lines else "it is empty"
        raise ConfigError(f"Cannot read labels from '{source}' ({cause}). {remedy}")
    headers, rows = rows[:start], rows[start:]  # Titles may stand above the header, and units below it.
    name, label = _columns(source, headers, rows)
    for row in rows:
        if len(row) <= max(name, label) or not _is_index(row[label]):
            raise ConfigError(f"The row {row} of '{source}' has no class index. {remedy}")
    return [(row[name], int(float(row[label]))) for row in rows]


def _is_entry(row: list[str]) -> bool:
    return len(row) > 1 and any(map(_is_image, row))


def _is_image(cell: str) -> bool:
    return cell.strip().lower().endswith(tuple(SUFFIXES))


def _is_index(cell: str) -> bool:
    return bool(re.fullmatch(_INDEX, cell.strip())) and float(cell).is_integer()


def _names_the_label(heading: str) -> bool:
    words = set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", heading).lower()))
    return bool(words & _LABEL_WORDS) and words <= _LABEL_WORDS | _FILLERS


def _columns(source: str, headers: list[list[str]], rows: list[list[str]]) -> tuple[int, int]:
    """Return the columns of the file name and of the label. Among more than two, only a heading marks the label."""
    filled = sorted({n for row in rows for n, cell in enumerate(row) if cell.strip()})
    images = [n for n in filled if any(n < len(row) and _is_image(row[n]) for row in rows)]
    if len({tuple(path_parts(row[n])[-1] for row in rows if n < len(row)) for n in images}) > 1:
        raise ConfigError(f"Several columns of '{source}' name images, as in the row {rows[0]}. Keep one.")
    # Of a name and a path to the same file, the path says more.
    name = max(images, key=lambda n: sum(len(row[n]) for row in rows if n < len(row)))
    headers = [header for header in headers if sum(bool(cell.strip()) for cell in header) > 1]  # Others are titles.
    marked = [[n for n, cell in enumerate(header) if _names_the_label(cell) and n not in images] for header in headers]
    labels = next((each for each in reversed(marked) if each), [])
    if len(labels) > 1:
        raise ConfigError(
            f"Several columns of '{source}' could be the label: {headers[marked.index(labels)]}. Keep one."
        )
    if len(filled) > 2 and (not labels or filled[-1] >= max(map(len, headers))):
        raise ConfigError(
            f"It is unclear which cell of the row {max(rows, key=len)} in '{source}' is the label. "
            "Give every column a heading, with 'label' for that one, or keep only the file name and the class index."
        )
    return name, next(iter(labels or [n for n in filled if n != name]), 1)
