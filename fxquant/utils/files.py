"""Writing files so that a failure leaves the earlier ones whole."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fxquant.errors import ConfigError


def check_file_name(name: str) -> None:
    if not name or Path(name).name != name:
        raise ConfigError(f"The model's name must be a plain file name, not {name!r}. Give the folder separately.")


@contextmanager
def staged(folder: str | os.PathLike[str], replacing: Iterable[str] = ()) -> Iterator[Path]:
    """Yield a scratch folder whose files move into ``folder``, all or none, once the block has succeeded.

    The files of ``folder`` that ``replacing`` names are removed in the same step.
    """
    target = Path(folder)
    try:
        target.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=target, prefix=".fxquant-")
    except OSError as error:
        raise ConfigError(f"Cannot write into '{target}': {error.strerror}. Choose a writable folder.") from error
    with scratch:
        yield Path(scratch.name)
        files = sorted(Path(scratch.name).iterdir())
        for file in files:
            if (target / file.name).is_dir():
                raise ConfigError(f"'{target / file.name}' is a folder. Remove it or choose another name.")
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        names = {*replacing, *(file.name for file in files)}
        earlier = [target / name for name in sorted(names) if (target / name).is_file()]
        if len(files) == 1 and all(each.name == files[0].name for each in earlier):
            files[0].replace(target / files[0].name)  # Readers in other processes never miss the file.
        else:
            _exchange(earlier, files, target)


def _exchange(earlier: list[Path], files: list[Path], target: Path) -> None:
    """Move all the earlier files out before any new one moves in, so that not even a crash leaves a mixture."""
    kept = Path(tempfile.mkdtemp(dir=target, prefix=".fxquant-earlier-"))
    moves = [(each, kept / each.name) for each in earlier] + [(each, target / each.name) for each in files]
    try:
        for source, destination in moves:
            source.replace(destination)
    except BaseException:
        for source, destination in reversed(moves):
            if not os.path.lexists(source):
                destination.replace(source)
        kept.rmdir()
        raise
    shutil.rmtree(kept)
