"""From a picture to the input of a model that comes with no image processor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from legato.ir import Arrays

if TYPE_CHECKING:
    from PIL import Image

Size = tuple[int, int]  # height and width
PIXEL_VALUES = "pixel_values"  # as transformers calls prepared pictures

_BILINEAR, _USUAL_SIZE, _USUAL_CROP = 2, 224, 0.875
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_GRAY_MEAN, _GRAY_STD = (0.449,), (0.226,)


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
        """An oblong input, as for a line of text or a person, gets the whole picture."""
        size = height, width = size or (_USUAL_SIZE, _USUAL_SIZE)
        resize = int(height / _USUAL_CROP) if height == width else size
        mean, std = (_MEAN, _STD) if channels == 3 else (_GRAY_MEAN, _GRAY_STD)
        return cls(size, resize, _BILINEAR, 1 / 255, mean, std)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Pixels":
        fields: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()}
        return cls(**fields)

    def __call__(self, images: Sequence["Image.Image"]) -> Arrays:
        """As an image processor gives them, with the channels first."""
        return {PIXEL_VALUES: np.stack([self._values(x).transpose(2, 0, 1) for x in images])}

    def _values(self, image: "Image.Image") -> np.ndarray:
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
