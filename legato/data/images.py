"""A folder of images, with a subfolder for each class. Each is decoded when a batch needs it."""

import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from legato.data.classes import read_labels
from legato.data.dataset import LABELS, Dataset
from legato.data.metadata import beside, read_json
from legato.data.pixels import Pixels, Size
from legato.data.reading import Reading
from legato.data.tables import Column
from legato.errors import InputError, LegatoError, about, warn
from legato.frontends.ledger import note_input
from legato.ir import Arrays, Tensor, dims
from legato.messages import some

_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx", "@eadir")  # what file managers leave behind


class Images(Dataset):
    def __init__(self, folder: Path, reading: Reading) -> None:
        super().__init__(reading)
        if reading.in_pairs:
            raise InputError("a folder of images has no pairs; use an .npz, or another --loss")
        self._folder, self._x = folder, reading.only_input("an image")
        self._is_channels_last, self._channels, size = _layout(self._x)
        self._files = _image_files(folder, reading.has_labels)
        self.count = len(self._files)
        if reading.has_labels:
            names = [file.partition("/")[0] for file in self._files]
            column = Column("the folder", names, self._files)
            self.labels[LABELS], self.classes = read_labels(column, reading)
        self._pixels = self._choose_pixels(reading, size)
        self.preprocessing = {"image": asdict(self._pixels)}
        for file in self._files:
            note_input(folder / file)
            self._decoded(file, is_check=True)

    def _choose_pixels(self, reading: Reading, size: Size | None) -> Pixels:
        pixels, source = Pixels.imagenet(size, self._channels), "ImageNet's scaling"
        config = beside(reading.path, "preprocessor_config.json")
        try:
            if "image" in reading.preprocessing:
                source = "as stored in the model"
                pixels = Pixels.from_stored(reading.preprocessing["image"])
            elif config is not None:
                source, settings = f"as in {config}", read_json(config)
                with about(str(config)):
                    pixels = pixels.following(settings)
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"cannot prepare images {source}: {error}") from None
        if not self._x.is_float:  # such a model scales for itself
            pixels = replace(pixels, scale=1, mean=(0,), std=(1,))
        channels = {len(pixels.mean), len(pixels.std)}
        if size not in (None, pixels.size) or not channels <= {1, self._channels}:
            takes = f"'{self._x.name}' has the shape {dims.show(self._x.shape)}"
            raise InputError(f"images {source} are {pixels}, but {takes}")
        self.notes.append(f"images, {source}: {pixels}")
        return pixels

    def _decoded(self, file: str, is_check: bool = False) -> Any:
        from PIL import Image, ImageOps

        try:
            with Image.open(self._folder / file) as opened:
                if is_check:
                    opened.draft(None, (1, 1))  # all of a JPEG is read, at an eighth of its size
                image = ImageOps.exif_transpose(opened)
                if image.mode.startswith("I;16"):  # which Pillow would clip
                    image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                image = image.convert("RGBA") if image.mode == "P" else image
                return image.convert("RGB" if self._channels == 3 else "L")
        except MemoryError:
            raise
        except Exception as error:  # each format's decoder raises its own kinds
            raise InputError(f"cannot read the image {file}: {error}") from None

    def place(self, sample: int) -> str:
        return self._files[sample]

    def describe(self, sample: int) -> dict[str, Any]:
        return {"file": self._files[sample]}

    def _read(self, samples: np.ndarray, among: np.ndarray) -> tuple[Arrays, None]:
        images = np.stack([self._pixels(self._decoded(self._files[i])) for i in samples])
        images = images if self._is_channels_last else images.transpose(0, 3, 1, 2)
        return {str(self._x.name): np.ascontiguousarray(images, self._x.dtype)}, None

    def _identity(self) -> str:
        return repr((self._files, self._pixels))


def _layout(x: Tensor) -> tuple[bool, int, Size | None]:
    """Whether the channels come last, how many there are, and the size if it is fixed."""
    if x.known_shape is None or x.rank != 4:
        shape = "not known" if x.known_shape is None else dims.show(x.shape)
        raise InputError(f"it holds no .npy files, and the shape of '{x.name}', {shape}, no images")
    is_last = x.shape[1] not in (1, 3) and x.shape[3] in (1, 3)
    channels, height, width = (x.shape[3], *x.shape[1:3]) if is_last else x.shape[1:]
    if isinstance(channels, int) and channels not in (1, 3):
        raise InputError(f"'{x.name}' has {channels} channels, and images 1 or 3; use an .npz")
    size = (int(height), int(width)) if dims.is_static((height, width)) else None
    return is_last, 1 if channels == 1 else 3, size


def _image_files(folder: Path, by_class: bool) -> list[str]:
    try:
        from PIL import Image
    except ImportError:
        raise LegatoError("images need Pillow: pip install pillow") from None
    readable = {
        suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN
    }
    files, others = list[str](), list[str]()
    for file in sorted(_files_within(folder)):
        is_image = ("/" in file or not by_class) and Path(file).suffix.lower() in readable
        (files if is_image else others).append(file)
    if not files:
        raise InputError("it holds neither .npy files, nor images in a subfolder for each class")
    if others:
        warn(f"left out of {folder}, as they are no images in a class's subfolder: {some(others)}")
    return files


def _files_within(folder: Path) -> Iterator[str]:
    def is_shown(name: str) -> bool:
        return not name.startswith(".") and name.lower() not in _CLUTTER

    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename}: {error.strerror}")

    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = filter(is_shown, folders)
        for name in filter(is_shown, files):
            yield Path(parent, name).relative_to(folder).as_posix()
