"""Pictures for a model that comes with an image processor's settings. transformers prepares them.

Only its own processors for Pillow are used, so no code of the model's runs and nothing is fetched.
"""

import json
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from legato.data.companions import CONFIG, IMAGE_PROCESSOR, PROCESSOR, Companions
from legato.data.hugging_face import transformers_module
from legato.data.pixels import PIXEL_VALUES, Pixels
from legato.errors import InputError, LegatoError, about
from legato.ir import Arrays

if TYPE_CHECKING:
    from PIL import Image

Settings = dict[str, Any]

_SUFFIX = re.compile(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$")
# These have no processor for Pillow, and only resize and normalize.
_STAND_INS = {"DINOv3ViT": "ViT", "Sam2": "ViT"}
_REMEDY = "prepare the images yourself, and give them as an .npz"


class ImageProcessor:
    def __init__(self, family: str, settings: Settings, source: str) -> None:
        transformers = transformers_module("transformers", f"reading {source}", "images")
        self._name, self._settings, self._source = f"{family}ImageProcessor", settings, source
        with about(source):
            try:
                kind = getattr(transformers, f"{_STAND_INS.get(family, family)}ImageProcessorPil")
                self._processor = kind.from_dict(settings | {"return_tensors": None})
            except (AttributeError, ImportError):
                found = f"transformers has no {self._name} that runs with what is installed"
                raise LegatoError(f"{found}; {_REMEDY}") from None
            except Exception as error:  # each processor raises its own kinds
                raise LegatoError(f"{self._name} refuses it: {error}") from None

    @classmethod
    def of(
        cls, companions: Companions, usual: Pixels, raw_scale: float | None
    ) -> "ImageProcessor | None":
        """The model's own, if it has one. A `raw_scale` replaces its scaling and normalizing."""
        nested = companions.settings(PROCESSOR).get("image_processor")
        name = PROCESSOR if isinstance(nested, dict) else IMAGE_PROCESSOR
        if (file := companions.find(name)) is None:
            return None
        settings = nested if isinstance(nested, dict) else companions.settings(name)
        family = _named_family(settings, companions.settings(CONFIG).get("model_type"))
        if family is None:
            family, settings = _completed(settings, usual)
        if raw_scale is not None:
            settings = settings | {"do_rescale": raw_scale != 1, "do_normalize": False}
            settings |= {} if raw_scale == 1 else {"rescale_factor": raw_scale}
        if len(usual.mean) == 1:  # the model takes gray pictures
            settings = settings | {"do_convert_rgb": False}
        return cls(family, settings, file.source)

    def __call__(self, images: Sequence["Image.Image"]) -> Arrays:
        """`pixel_values` with the channels first, and whatever else it makes, such as a mask."""
        try:
            made = self._processor(list(images))
        except MemoryError:
            raise
        except Exception as error:  # each processor raises its own kinds
            raise InputError(f"{self} fails: {error}") from None
        if len({np.shape(pixels) for pixels in made.get(PIXEL_VALUES, ())}) != 1:
            found = f"{self._name} does not give images of one size"
            raise InputError(f"{found}; use --batch-size 1, or {_REMEDY}")
        return {name: np.asarray(rows) for name, rows in made.items()}

    def __str__(self) -> str:
        return f"{self._name}, as {self._source} sets it"

    def __repr__(self) -> str:
        return f"{self._name}({json.dumps(self._settings, sort_keys=True)})"


def _named_family(settings: Settings, model_type: Any) -> str | None:
    """Such as "ViT". Settings that name none go by the model's type."""
    name = settings.get("image_processor_type") or settings.get("feature_extractor_type")
    if not name and model_type:
        module = "transformers.models.auto.image_processing_auto"
        names = transformers_module(module, "an image processor", "images")
        name = names.IMAGE_PROCESSOR_MAPPING_NAMES.get(str(model_type), {}).get("pil")
    return _SUFFIX.sub("", str(name)) if name else None


def _completed(settings: Settings, usual: Pixels) -> tuple[str, Settings]:
    """For settings of no known processor, one that takes their keys. The rest is as `usual`."""
    sides = "height", "width"
    resize = usual.resize
    size = dict(zip(sides, resize)) if isinstance(resize, tuple) else {"shortest_edge": resize}
    defaults: Settings = {"size": size, "resample": usual.resample}
    defaults |= {"image_mean": usual.mean, "image_std": usual.std}
    if "crop_pct" in settings:
        return "ConvNext", defaults | {"size": {"shortest_edge": usual.size[0]}} | settings
    whole = dict(zip(sides, usual.size))
    if not settings.get("do_center_crop", True):
        defaults["size"] = whole
    given = (defaults | settings)["size"]
    is_whole = not isinstance(given, dict) or "shortest_edge" not in given
    if is_whole and not settings.get("do_center_crop", "crop_size" in settings):
        return "ViT", defaults | settings
    return "Bit", defaults | {"crop_size": whole} | settings
