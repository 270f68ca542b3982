"""The import of transformers, which takes seconds and so waits until it is needed."""

import importlib
import logging
from types import ModuleType

from legato.errors import LegatoError

_VERSION = "5"


def transformers_module(name: str, purpose: str, extra: str) -> ModuleType:
    """`name` is that of transformers itself, or of a module within it."""
    remedy = f'install the extra `{extra}`, or pip install "transformers=={_VERSION}.*" jinja2'
    logging.getLogger("transformers").addFilter(_is_news)
    try:
        version = importlib.import_module("transformers").__version__
        if version.partition(".")[0] != _VERSION:
            raise LegatoError(f"transformers {version} is not supported: {remedy}")
        return importlib.import_module(name)
    except ImportError as error:
        raise LegatoError(f"{purpose} needs transformers ({error}): {remedy}") from None


def _is_news(record: logging.LogRecord) -> bool:
    """Nothing that Legato asks of transformers needs PyTorch."""
    return not record.getMessage().startswith("PyTorch was not found")
