"""The Python interface: thin, over the layers below."""

import legato.autodiff.preview  # which registers the lowering of Gradient
from legato.api.model import Model, load
from legato.api.session import Session
