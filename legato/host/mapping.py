"""Mapping a file so that it can still be renamed and deleted, which Windows must be told."""

import ctypes
import os
import sys
from pathlib import Path

import numpy as np

_GENERIC_READ, _SHARE_READ_WRITE_DELETE, _OPEN_EXISTING = 0x80000000, 7, 3


def mapped(path: Path) -> np.ndarray:
    """Its bytes, read-only."""
    if not path.stat().st_size:
        return np.empty(0, np.uint8)
    with open(path, "rb", opener=_open_shared) as file:
        return np.asarray(np.memmap(file, np.uint8, "r"))


def _open_shared(path: str, flags: int) -> int:
    if sys.platform == "win32":
        import msvcrt
        from ctypes.wintypes import DWORD, HANDLE, LPCWSTR, LPVOID

        create = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
        create.argtypes = [LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE]
        create.restype = ctypes.c_ssize_t
        access = _GENERIC_READ, _SHARE_READ_WRITE_DELETE
        if (handle := create(os.fspath(path), *access, None, _OPEN_EXISTING, 0, None)) == -1:
            raise ctypes.WinError(ctypes.get_last_error())
        return msvcrt.open_osfhandle(handle, flags)
    return os.open(path, flags)
