"""A folder of images, with a subfolder for each class. Each is decoded when a batch needs it."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from legato.data.classes import read_labels
from legato.data.dataset import LABELS, Dataset
from legato.data.pixels import PIXEL_VALUES, Pixels, Size
from legato.data.processors import ImageProcessor
from legato.data.reading import Reading
from legato.data.tables import Column
from legato.data.tones import Tones, is_deep
from legato.errors import InputError, LegatoError, about, warn
from legato.frontends.ledger import note_input
from legato.ir import Arrays, Tensor, dims
from legato.ir.feeds import shape_fits
from legato.messages import some

if TYPE_CHECKING:
    from PIL import Image

_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx", "@eadir")  # what file managers leave behind


class Images(Dataset):
    def __init__(self, source: Path | list[Path], reading: Reading) -> None:
        """`source` is a folder, a single image, or a list of images."""
        super().__init__(reading)
        if reading.in_pairs:
            raise InputError("a folder of images has no pairs; use an .npz, or another --loss")
        named = [x for x in reading.inputs if x.name == PIXEL_VALUES]
        self._x = named[0] if named else reading.only_input("an image")
        self._is_channels_last, self._channels, size = layout(self._x)
        self._folder, self._files = _image_files(source, reading.has_labels)
        self.count = len(self._files)
        if reading.has_labels:
            names = [file.partition("/")[0] for file in self._files]
            column = Column("the folder", names, self._files)
            self.labels[LABELS], self.classes = read_labels(column, reading)
        try:
            self._tones = Tones(**reading.preprocessing.get("tones", {}))
            self._preparation = self._choose_preparation(reading, size)
        except (TypeError, ValueError) as error:
            raise InputError(f"the model's stored preprocessing is damaged: {error}") from None
        for extreme in self._survey(reading):
            self._prepared([extreme])
        self.preprocessing["tones"] = asdict(self._tones)

    def _choose_preparation(self, reading: Reading, size: Size | None) -> Pixels | ImageProcessor:
        pixels, source = Pixels.imagenet(size, self._channels), "ImageNet's scaling"
        scale = _raw_scale(self._x, reading)
        if "image" in reading.preprocessing:
            pixels = Pixels.from_stored(reading.preprocessing["image"])
            source = "as the model was trained"
        elif processor := ImageProcessor.of(reading.companions, pixels, scale):
            self.notes.append(f"images: by transformers' {processor}")
            return processor
        if scale is not None:
            pixels = replace(pixels, scale=scale, mean=(0,), std=(1,))
        if not {len(pixels.mean), len(pixels.std)} <= {1, self._channels}:
            raise InputError(f"images {source} are {pixels}, but {_described(self._x)}")
        self.notes.append(f"images, {source}: {pixels}")
        self.preprocessing["image"] = asdict(pixels)
        return pixels

    def _survey(self, reading: Reading) -> list[str]:
        """Check the files, and settle their tones. Returns the tallest and the widest."""
        aspects, transparent = np.zeros(self.count), 0
        ranges: dict[str, np.ndarray] = {}  # the least and greatest sample of each deep picture
        for sample, file in enumerate(self._files):
            note_input(self._folder / file)
            with self._opened(file) as image:
                aspects[sample] = image.width / image.height
                transparent += image.has_transparency_data
                if is_deep(image):
                    samples = np.asarray(image)
                    ranges[file] = np.array([samples.min(), samples.max()])
                elif not reading.is_streamed:
                    image.draft(None, (1, 1))  # all of a JPEG is read, at an eighth of its size
                    image.load()
        self._tones = self._tones.fitted(ranges, clips=reading.is_version_1)
        for dtype in sorted({ends.dtype.name for ends in ranges.values()}):
            white = self._tones.whites[dtype] or "all from 255 on"
            self.notes.append(f"in {dtype} images, 0 is black and {white} white")
        if transparent and self._tones.heeds_alpha:
            ground = "white, or on black if all that is drawn is white"
            self.notes.append(f"images with transparency are laid on {ground}: {transparent:,}")
        return [self._files[aspects.argmin()], self._files[aspects.argmax()]]

    @contextlib.contextmanager
    def _opened(self, file: str) -> Iterator["Image.Image"]:
        from PIL import Image

        try:
            with Image.open(self._folder / file) as image:
                yield image
        except MemoryError:
            raise
        except Exception as error:  # each format's decoder raises its own kinds
            raise InputError(f"cannot read the image {file}: {error}") from None

    def _decoded(self, file: str) -> "Image.Image":
        from PIL import ImageOps

        with self._opened(file) as image:
            return self._tones(
                ImageOps.exif_transpose(image), "RGB" if self._channels == 3 else "L"
            )

    def place(self, sample: int) -> str:
        return self._files[sample]

    def describe(self, sample: int) -> dict[str, Any]:
        return {"file": self._files[sample]}

    def _read(self, samples: np.ndarray, among: np.ndarray) -> tuple[Arrays, None]:
        """One photo is in memory at a time, unless a processor must pad them to one size."""
        files = [self._files[sample] for sample in samples]
        each = [self._prepared([file]) for file in files]
        if len({feeds[str(self._x.name)].shape for feeds in each}) > 1:
            return self._prepared(files), None
        return {name: np.concatenate([feeds[name] for feeds in each]) for name in each[0]}, None

    def _prepared(self, files: Sequence[str]) -> Arrays:
        images = list(map(self._decoded, files))
        with about(some(files)):
            made = self._preparation(images)
            pixels = made[PIXEL_VALUES]
            if self._is_channels_last:
                pixels = np.moveaxis(pixels, -3, -1)
            if not shape_fits(pixels.shape[1:], self._x.shape[1:]):
                found = (
                    f"the image comes out as {dims.show(pixels.shape[1:])} ({self._preparation})"
                )
                raise InputError(f"{found}, but {_described(self._x)}")
        made[str(self._x.name)] = pixels
        if unmade := [x.name for x in self.inputs if x.name not in made]:
            raise InputError(f"an image cannot fill the input '{unmade[0]}'; use an .npz")
        return {str(x.name): np.ascontiguousarray(made[str(x.name)], x.dtype) for x in self.inputs}

    def _identity(self) -> str:
        return repr((self._files, self._preparation))

    def _contents(self) -> Iterator[np.ndarray]:
        return (np.fromfile(self._folder / file, np.uint8) for file in self._files)


def _raw_scale(x: Tensor, reading: Reading) -> float | None:
    """If the model normalizes pixels itself: 1 where it takes 0 to 255, or else 1/255."""
    if not x.is_float:
        return 1
    if not isinstance(record := reading.normalized.get(str(x.name)), dict):
        return None
    return 1 if np.abs([*record["mean"], *record["std"]]).max() > 1 else 1 / 255


def _described(x: Tensor) -> str:
    return f"'{x.name}' has the shape {dims.show(x.shape)}"


def layout(x: Tensor) -> tuple[bool, int, Size | None]:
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


def _image_files(folder: Path | list[Path], by_class: bool) -> tuple[Path, list[str]]:
    """A folder, and paths within it."""
    try:
        from PIL import Image
    except ImportError:
        raise LegatoError("images need Pillow: install the extra `images`") from None
    if isinstance(folder, list) or not folder.is_dir():
        if by_class:
            raise InputError(
                "one image has no label; give a folder with a subfolder for each class"
            )
        if isinstance(folder, list):
            return Path(), list(map(str, folder))
        return folder.parent, [folder.name]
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
    return folder, files


def _files_within(folder: Path) -> Iterator[str]:
    def is_shown(name: str) -> bool:
        return not name.startswith(".") and name.lower() not in _CLUTTER

    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename}: {error.strerror}")

    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = filter(is_shown, folders)
        for name in filter(is_shown, files):
            yield Path(parent, name).relative_to(folder).as_posix()
