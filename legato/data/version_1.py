"""How a run that began under version 1 of `preprocessing` reads its data, when it is resumed.

Its checkpoint holds a hash of the prepared samples, and no record of how they were prepared. So the
record that it would have stored in its model is worked out again, and translated as a stored one.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from legato.data.companions import CONFIG, IMAGE_PROCESSOR, beside
from legato.data.images import layout
from legato.data.metadata import from_version_1, stored_classes
from legato.data.pixels import Pixels, Size
from legato.data.reading import Reading
from legato.errors import LegatoError
from legato.ir import Module

_MAX_LENGTH, _CROP = 256, 0.875
_WARPED_FROM = 384  # with `crop_pct`, pictures of this size or more were not cropped


def as_in_version_1(reading: Reading, module: Module, has_new_head: bool) -> Reading:
    """What the model itself has stored still goes first."""
    record = from_version_1({"max_length": reading.tokens.fixed_length or _MAX_LENGTH})
    # Where this fails, the run cannot have been on pictures.
    with contextlib.suppress(LegatoError, LookupError, TypeError, ValueError):
        record |= from_version_1({"image": asdict(_pixels(reading))})
    record |= reading.preprocessing
    # Any config.json in the parent folder named the classes, even if it may be another model's.
    classes = None if has_new_head else stored_classes(module, beside(reading.path, CONFIG))
    return replace(reading, preprocessing=record, classes=classes, is_version_1=True)


def _pixels(reading: Reading) -> Pixels:
    _, channels, size = layout(reading.only_input("an image"))
    usual = Pixels.imagenet(size, channels)
    usual = replace(usual, resize=int(max(usual.size) / _CROP))  # for an oblong input too
    config = reading.companions.settings(IMAGE_PROCESSOR)
    size, resize = _sizes(config, usual.size)
    scale = config.get("rescale_factor", usual.scale) if config.get("do_rescale", True) else 1
    normalizes = config.get("do_normalize", True)
    return Pixels(
        size,
        (resize or usual.resize) if config.get("do_resize", True) else None,
        int(config.get("resample", usual.resample)),
        float(scale),
        _floats(config.get("image_mean") or usual.mean) if normalizes else (0,),
        _floats(config.get("image_std") or usual.std) if normalizes else (1,),
    )


def _sizes(config: Mapping[str, Any], usual: Size) -> tuple[Size, Size | int | None]:
    """That of the crop, and that to which a picture is resized before."""
    crops = config.get("do_center_crop", "crop_size" in config)
    resize = _size(config.get("size"), is_side=crops or "crop_pct" in config)
    if isinstance(resize, int) and config.get("crop_pct"):
        square = resize, resize
        return square, int(resize / config["crop_pct"]) if resize < _WARPED_FROM else square
    if crops and isinstance(crop := _size(config.get("crop_size"), is_side=False), tuple):
        return crop, resize
    return resize if isinstance(resize, tuple) else usual, resize


def _size(given: Any, is_side: bool) -> Size | int | None:
    """With `is_side`, a bare number is the shorter side, and else it is a square."""
    if not given:
        return None
    if isinstance(given, Mapping):
        if "shortest_edge" in given:
            return int(given["shortest_edge"])
        return int(given["height"]), int(given["width"])
    if isinstance(given, list):
        return int(given[0]), int(given[1])
    return int(given) if is_side else (int(given), int(given))


def _floats(given: Any) -> tuple[float, ...]:
    return tuple(map(float, np.ravel(given)))
