"""Keeping slow builds on disk.

An entry is one file: a SHA-256 of its key and of the rest, a line of JSON that lists the layers, and the binary. It
appears by a rename, so readers never see half of one, and of two writers the later simply wins.
"""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import astuple, dataclass
from pathlib import Path

import onnx

import fxquant
from fxquant.errors import ConfigError
from fxquant.runtime.onnx_files import ModelSource, model_files
from fxquant.runtime.report import Layer
from fxquant.utils.files import staged
from fxquant.utils.logger import logger

_CHECKSUM_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Build:
    """A native library or an engine, and its kernels."""

    binary: bytes
    layers: tuple[Layer, ...]


def cache_folder() -> Path:
    """Return ``$FXQUANT_CACHE``, or else ``fxquant`` in ``$XDG_CACHE_HOME`` or ``~/.cache``."""
    if folder := os.environ.get("FXQUANT_CACHE"):
        return Path(os.path.expanduser(folder))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fxquant")


def model_digest(model: ModelSource) -> str:
    """Return a hash of the model's content, with the weights that are stored beside it."""
    if isinstance(model, onnx.ModelProto):
        return hashlib.sha256(model.SerializeToString(deterministic=True)).hexdigest()
    digest = hashlib.sha256()
    for path in model_files(model):
        if not path.is_file():
            raise ConfigError(f"'{model}' keeps weights in '{path}', which is missing. Copy that file too.")
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


def cached(runtime: str, key: object, build: Callable[[], Build]) -> Build:
    """Return the stored result for ``key``, or else build and store it. The key's repr must identify the result."""
    name = hashlib.sha256(repr((fxquant.__version__, key)).encode()).hexdigest()
    path = cache_folder() / runtime / name
    if (found := _read(path)) is not None:
        return found
    result = build()
    body = json.dumps([astuple(layer) for layer in result.layers]).encode() + b"\n" + result.binary
    try:
        # Entries are code that will be run, so other users get no access.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with staged(path.parent) as folder:
            (folder / name).write_bytes(_checksum(name, body) + body)
    except (OSError, ConfigError) as error:
        logger.warning("The build cannot be cached (%s). Set FXQUANT_CACHE to a writable folder.", error)
    return result


def _read(path: Path) -> Build | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    body = content[_CHECKSUM_BYTES:]
    if content[:_CHECKSUM_BYTES] != _checksum(path.name, body):
        logger.warning("The cached build '%s' is damaged, and is built again.", path)
        return None
    layers, _, binary = body.partition(b"\n")
    return Build(binary, tuple(Layer(*fields) for fields in json.loads(layers)))


def _checksum(name: str, body: bytes) -> bytes:
    digest = hashlib.sha256(name.encode())
    digest.update(body)
    return digest.digest()
