"""From a picture to a model's input: resizing, cropping and scaling."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from legato.errors import InputError

if TYPE_CHECKING:
    from PIL import Image

Size = tuple[int, int]  # height and width

_BILINEAR, _USUAL_SIZE, _USUAL_CROP = 2, 224, 0.875
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_GRAY_MEAN, _GRAY_STD = (0.449,), (0.226,)
_WARPED_FROM = 384  # ConvNeXt's processor does not crop from this size on


@dataclass(frozen=True)
class Pixels:
    """The picture is resized, its middle is cut to `size`, and it is `(x * scale - mean) / std`."""

    size: Size
    resize: Size | int | None  # to a size, or so that the shorter side is this long
    resample: int  # as Pillow numbers its filters
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __post_init__(self) -> None:
        sizes = [*self.size, *np.ravel(self.resize or 1)]
        if min(sizes) < 1 or not all(self.std) or self.resample not in range(6):
            raise ValueError("a size, a deviation or the filter is out of range")

    @classmethod
    def imagenet(cls, size: Size | None, channels: int) -> "Pixels":
        size = size or (_USUAL_SIZE, _USUAL_SIZE)
        mean, std = (_MEAN, _STD) if channels == 3 else (_GRAY_MEAN, _GRAY_STD)
        return cls(size, int(max(size) / _USUAL_CROP), _BILINEAR, 1 / 255, mean, std)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Pixels":
        fields: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()}
        return cls(**fields)

    def following(self, config: Mapping[str, Any]) -> "Pixels":
        """As Hugging Face's image processors read a `preprocessor_config.json`."""
        crops = config.get("do_center_crop", "crop_size" in config)
        resize = _size(config.get("size"), is_side=crops or "crop_pct" in config)
        size = resize if isinstance(resize, tuple) else self.size
        if isinstance(resize, int) and config.get("crop_pct"):
            size = (resize, resize)
            resize = int(resize / config["crop_pct"]) if resize < _WARPED_FROM else size
        elif crops and isinstance(crop := _size(config.get("crop_size"), False), tuple):
            size = crop
        normalizes = config.get("do_normalize", True)
        return replace(
            self,
            size=size,
            resize=(resize or self.resize) if config.get("do_resize", True) else None,
            resample=int(config.get("resample", self.resample)),
            scale=float(
                config.get("rescale_factor", 1 / 255) if config.get("do_rescale", 1) else 1
            ),
            mean=_numbers(config.get("image_mean") or self.mean) if normalizes else (0,),
            std=_numbers(config.get("image_std") or self.std) if normalizes else (1,),
        )

    def __call__(self, image: "Image.Image") -> np.ndarray:
        """(height, width, channels) in float32."""
        if isinstance(self.resize, int):
            shorter = min(image.size)
            width, height = (self.resize * side // shorter for side in image.size)
        else:
            height, width = self.resize or image.size[::-1]
        image = image.resize((width, height), self.resample)
        top, left = (height - self.size[0]) // 2, (width - self.size[1]) // 2
        image = image.crop((left, top, left + self.size[1], top + self.size[0]))
        values = np.asarray(image, np.float32).reshape(*self.size, -1)
        mean, std = (np.array(each, np.float32) for each in (self.mean, self.std))
        return (values * np.float32(self.scale) - mean) / std

    def __str__(self) -> str:
        def shown(size: Size | int) -> str:
            return f"a shorter side of {size}" if isinstance(size, int) else f"{size[0]}x{size[1]}"

        steps = [] if self.resize is None else [f"resized to {shown(self.resize)}"]
        steps += [] if self.resize == self.size else [f"cropped to {shown(self.size)}"]
        mean, std = (" ".join(f"{x:.3g}" for x in each) for each in (self.mean, self.std))
        return ", ".join([*steps, f"times {self.scale:.3g}", f"mean {mean}", f"deviation {std}"])


def _size(given: Any, is_side: bool) -> Size | int | None:
    """A bare number is the shorter side if a crop follows, and else a square."""
    if isinstance(given, Mapping):
        if "shortest_edge" in given:
            return int(given["shortest_edge"])
        if "height" not in given:
            raise InputError(f"a size by {', '.join(given)} is not supported")
        given = given["height"], given["width"]
    if isinstance(given, list | tuple):
        return int(given[0]), int(given[1])
    return given and (int(given) if is_side else (int(given), int(given)))


def _numbers(given: Any) -> tuple[float, ...]:
    return tuple(map(float, np.ravel(given)))
