"""From a picture of any depth, transparent or not, to 8-bit RGB or gray.

Pillow's own conversion drops transparency and clips deep samples, which leaves many a picture
all black or all white.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from legato.errors import InputError, about

if TYPE_CHECKING:
    from PIL import Image

_WHOLE_WHITES = (2**8 - 1, 2**12 - 1, 2**16 - 1)
_OVERSHOOT = 0.1  # of the range; filters and noise take floats a little past it
_DIMMEST = 1 / 16  # of the range, that the brightest of all pictures must reach
_PALE = 224  # in 8 bits; what is nowhere darker does not show on white
_REMEDY = "scale the images from 0 to 1, or give them as an .npz"


@dataclass(frozen=True)
class Tones:
    """A file does not say which of its deep samples is white, so that is settled for all alike."""

    whites: Mapping[str, int | None] = field(default_factory=dict)  # by dtype; None clips at 255
    heeds_alpha: bool = True

    def fitted(self, ranges: Mapping[str, np.ndarray], clips: bool) -> "Tones":
        """With a white for each dtype. `ranges` has each deep file's least and greatest sample."""
        whites = dict(self.whites)
        brightest_first = sorted(ranges, key=lambda file: -float(ranges[file][1]))
        for file in brightest_first:
            ends = ranges[file]
            with about(file):
                if not np.isfinite(ends).all():
                    raise InputError("it holds NaN or an infinity")
                if ends.dtype.name not in whites:
                    whites[ends.dtype.name] = None if clips else _white(ends)
                if white := whites[ends.dtype.name]:
                    _require_within(ends, white)
        return replace(self, whites=whites)

    def __call__(self, image: "Image.Image", mode: str) -> "Image.Image":
        from PIL import Image

        if is_deep(image):
            samples = np.asarray(image)
            if white := self.whites[samples.dtype.name]:
                image = Image.fromarray(_in_8_bits(samples, white))
        if image.has_transparency_data or image.mode == "P":
            image = image.convert("RGBA")
            if self.heeds_alpha:
                image = Image.alpha_composite(Image.new("RGBA", image.size, _ground(image)), image)
        return (image.convert("RGB") if image.mode == "LAB" else image).convert(mode)


def is_deep(image: "Image.Image") -> bool:
    """Pillow itself brings colours of 16 bits down to 8, but not grays."""
    return image.mode.startswith(("I", "F"))


def _slack(ends: np.ndarray, white: int) -> float:
    return white * _OVERSHOOT if ends.dtype.kind == "f" else 0


def _white(ends: np.ndarray) -> int:
    """The least usual one that holds the samples, unless they would all be near black."""
    usual = (1, *_WHOLE_WHITES) if ends.dtype.kind == "f" else _WHOLE_WHITES
    brightest = float(ends[1])
    for white in usual:
        is_bright_enough = white == usual[0] or brightest >= white * _DIMMEST
        if brightest <= white + _slack(ends, white) and is_bright_enough:
            return white
    found = f"its {ends.dtype.name} samples reach {brightest:g}"
    raise InputError(f"{found}, and white is one of {', '.join(map(str, usual))}; {_REMEDY}")


def _require_within(ends: np.ndarray, white: int) -> None:
    (low, high), slack = ends.tolist(), _slack(ends, white)
    if low < -slack or high > white + slack:
        found = f"its {ends.dtype.name} samples run from {low:g} to {high:g}"
        raise InputError(f"{found}, where black is 0 and white is {white}; {_REMEDY}")


def _in_8_bits(samples: np.ndarray, white: int) -> np.ndarray:
    if samples.dtype.kind == "f":
        return np.rint(samples * (255 / white)).clip(0, 255).astype(np.uint8)
    return (samples // ((white + 1) // 256)).astype(np.uint8)


def _ground(image: "Image.Image") -> str:
    """White, as viewers show it, unless all that is drawn is white too."""
    values = np.asarray(image)
    drawn = values[values[..., 3] > 0, :3]
    return "black" if drawn.size and drawn.min() >= _PALE else "white"
