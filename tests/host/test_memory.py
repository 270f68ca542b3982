"""The memory that the system tells of."""

import pytest

import legato
from legato.host import memory


def test_a_gibibyte_is_granted_and_a_pebibyte_is_not():
    memory.require_memory(2**30)
    with pytest.raises(legato.LegatoError, match="GiB of memory"):
        memory.require_memory(2**50)
