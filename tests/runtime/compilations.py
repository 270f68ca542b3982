"""Counts the kernels that a process compiles, as opposed to finds in the cache."""

import logging
from logging.handlers import BufferingHandler


def record_compilations():
    """A list that gains an entry for each, from now on."""
    logger, handler = logging.getLogger("legato.compiler"), BufferingHandler(capacity=10**6)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    return handler.buffer
