"""Examples for a model of transformers: texts through its tokenizer, images through its processor, or arrays."""

import functools
import inspect
import unicodedata
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedModel

from fxquant.cli.annotations import is_annotation_source
from fxquant.cli.data import Examples, check_labels_exist, image_files, open_data
from fxquant.cli.images import Preprocessing, read_image
from fxquant.cli.labels import read_labels
from fxquant.cli.options import Bench, ImageOptions, Quantize, refuse
from fxquant.errors import CalibrationError, ConfigError
from fxquant.utils.logger import logger

_LONGEST_TEXT, _RUNNING_TEXT = 512, 256  # In tokens.
_RECORDS = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")
_OF_IMAGES = ("size", "mean", "std", "letterbox", "stretch", "labels", "task", "confidence", "names")


def is_arrays(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz")


def open_examples(path: Path, options: Quantize | Bench, model: PreTrainedModel, processor: Any, most: int) -> Examples:
    """Return examples whose batches are dicts of the model's arguments. No more than ``most`` will be used."""
    name = model.main_input_name
    if name == "input_ids" and not is_arrays(path):
        refuse(options, _OF_IMAGES, "is not for a text file")
        length = _length(options.length, model, processor)
        if model.can_generate() and not model.config.is_encoder_decoder:
            return _running_text(path, processor, length)
        return _lines(path, model, processor, length, most)
    refuse(options, ("length",), "is for a text file")
    if is_arrays(path):
        arrays = open_data(path, options, model, {})
        return replace(arrays, read=lambda index: x if isinstance(x := arrays.read(index), dict) else {name: x})
    if name != "pixel_values" or not path.is_dir():
        form = "a folder of images, or " * (name == "pixel_values")
        raise ConfigError(f"The model reads {name}. Give as --data {form}a .npy or .npz file from its processor.")
    return _images(path, options, processor)


def _read_text(path: Path) -> str:
    if not path.is_file():
        raise ConfigError(f"There is no text file at '{path}'. Check --data.")
    if path.suffix.lower() in _RECORDS:
        raise ConfigError(f"'{path}' holds records, whose keys would be read as text. Save the texts in a .txt file.")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise CalibrationError(f"'{path}' is not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise CalibrationError(f"'{path}' has NUL characters, as UTF-16 and binary files do. Save it as UTF-8 text.")
    return unicodedata.normalize("NFC", text).strip()


def _length(asked: int | None, model: PreTrainedModel, tokenizer: Any) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    limit = min(each for each in (tokenizer.model_max_length, positions) if each > 0)
    if asked and asked > limit:
        raise ConfigError(f"--length {asked} is more than the {limit} tokens that the model takes. Give fewer.")
    is_decoder = model.can_generate() and not model.config.is_encoder_decoder
    return asked or min(limit, _RUNNING_TEXT if is_decoder else _LONGEST_TEXT)


def _lines(path: Path, model: PreTrainedModel, tokenizer: Any, length: int, most: int) -> Examples:
    """Return each line that is not blank as an example, in batches that are padded to their longest."""
    if not (lines := [text for line in _read_text(path).split("\n") if (text := line.strip())]):
        raise CalibrationError(f"'{path}' is empty. Give a text in each line.")
    if tokenizer.pad_token is None:
        raise ConfigError("The tokenizer cannot pad a batch. Set its pad_token, and save it with the model.")
    if length <= (special := tokenizer.num_special_tokens_to_add()):
        raise ConfigError(f"--length {length} leaves no room beside the tokenizer's {special} own tokens. Give more.")
    taken = inspect.signature(model.forward).parameters

    def collate(texts: list[str]) -> dict[str, Tensor]:
        batch = tokenizer(texts, padding=True, truncation=True, max_length=length, return_tensors="pt")
        return {name: batch[name] for name in taken if name in batch}

    examples = Examples(lines.__getitem__, range(len(lines)), None, collate=collate)
    chosen = [lines[index] for index in examples.some(most).indices]
    if cut := sum(len(ids) > length for ids in tokenizer(chosen, verbose=False)["input_ids"]):
        logger.warning("%d of the %d texts that are used are cut to %d tokens. See --length.", cut, len(chosen), length)
    return examples


def _running_text(path: Path, tokenizer: Any, length: int) -> Examples:
    """Return the whole text in pieces of ``length`` tokens, each of which starts as the tokenizer starts a text."""
    ids = tokenizer(_read_text(path), add_special_tokens=False, verbose=False)["input_ids"]
    start = [each for each in tokenizer("a")["input_ids"][:1] if each == tokenizer.bos_token_id]
    if len(ids) < 2 * (step := length - len(start)):
        raise CalibrationError(
            f"'{path}' has {len(ids)} tokens, which is less than two pieces of {length}. Give more text, or a "
            "smaller --length."
        )

    def read(index: int) -> dict[str, Tensor]:
        piece = torch.tensor(start + ids[index * step : (index + 1) * step])
        return {"input_ids": piece, "attention_mask": torch.ones_like(piece)}

    return Examples(read, range(len(ids) // step), None, batch=2)  # The logits of a batch are large.


def image_inputs(processor: Any, size: str | None, image: Image.Image) -> dict[str, Tensor]:
    """Return one image as the model takes it, without a batch axis."""
    settings: dict[str, object] = {}
    if size:
        height, width = Preprocessing.choose({}, ImageOptions(size=size)).shape[1:]
        settings = {"size": {"height": height, "width": width}, "do_center_crop": False}
    return {"pixel_values": processor(images=image, return_tensors="pt", **settings)["pixel_values"][0]}


def _images(folder: Path, options: Quantize | Bench, processor: Any) -> Examples:
    refuse(options, ("mean", "std", "letterbox", "stretch"), "is not for a model whose processor prepares the images")
    check_labels_exist(options)
    if options.labels and is_annotation_source(options.labels):
        raise ConfigError(
            "Boxes and masks cannot follow an image through the model's processor. Leave --labels out, or return the "
            "model from a file.py:factory, with --size, --mean and --std."
        )
    files = image_files(folder)

    def prepared(index: int) -> dict[str, Tensor]:
        return image_inputs(processor, options.size, Image.fromarray(read_image(files[index])))

    first_shape = functools.cache(lambda: prepared(0)["pixel_values"].shape)

    def read(index: int) -> dict[str, Tensor]:
        if (inputs := prepared(index))["pixel_values"].shape != first_shape():
            raise CalibrationError(
                f"The processor gives '{files[index]}' another size than '{files[0]}', and an export has one. "
                "Choose it with --size."
            )
        return inputs

    return Examples(read, range(len(files)), read_labels(options.labels, folder, files) if options.labels else None)
