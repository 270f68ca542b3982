"""The Python interface: thin, over the layers below."""

import legato.autodiff.preview  # noqa: F401 (it registers the lowering of Gradient)
from legato.api.model import Model, load
from legato.api.session import Session

__all__ = ["Model", "Session", "load"]
