"""Machine code and plans on disk. The cache only ever saves time: whatever goes wrong is a miss."""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import llvmlite
import platformdirs

from legato.runtime.codegen import cpu

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_RUNTIME = Path(__file__).parents[1]


def folder() -> Path:
    return Path(os.environ.get("LEGATO_CACHE_DIR") or platformdirs.user_cache_dir("legato"))


@dataclass(frozen=True)
class Store:
    name: str
    sources: tuple[Path, ...]  # folders: an entry is void once a Python file in them changes
    most_files: int
    most_bytes: int

    def key(self, description: str, source_file: str = __file__) -> str:
        """A name for an entry, which changes with anything that could change the entry."""
        known = _fingerprint(self.sources) + _hash_file(source_file)
        return hashlib.sha256(known + ascii(description).encode()).hexdigest()[:32]

    def read(self, key: str) -> bytes | None:
        try:
            content = (folder() / self.name / key).read_bytes()
        except OSError:
            return None
        checksum, entry = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        return entry if checksum == _checksum(key, entry) else None

    def write(self, key: str, entry: bytes) -> None:
        place = folder() / self.name
        with contextlib.suppress(OSError):
            place.mkdir(mode=0o700, parents=True, exist_ok=True)
            _written[place] = _written.get(place, self.most_bytes) + len(entry)
            if _written[place] > self.most_bytes // _CHECKS:
                _written[place] = 0
                self._make_room(place)
            descriptor, draft = tempfile.mkstemp(dir=place)
            try:
                with open(descriptor, "wb") as file:
                    file.write(_checksum(key, entry) + entry)
                os.replace(draft, place / key)
            except OSError:
                os.unlink(draft)

    def _make_room(self, place: Path) -> None:
        """The older half of a full store goes. It is mostly what earlier versions left."""
        with contextlib.suppress(OSError):  # another process is at it
            files = list(os.scandir(place))
            size = sum(file.stat().st_size for file in files)
            if len(files) >= self.most_files or size >= self.most_bytes:
                files.sort(key=lambda file: file.stat().st_mtime)
                for file in files[: (len(files) + 1) // 2]:
                    os.unlink(file)


_CHECKS = 8  # of a store's size, while one process fills it
_written: dict[Path, int] = {}  # bytes since the last

# A kernel has a few kilobytes, and a large model needs about a hundred.
KERNELS = Store(
    "kernels",
    (_RUNTIME / "codegen", _RUNTIME / "execute", _RUNTIME / "kernels"),
    most_files=10_000,
    most_bytes=2**28,
)
PLANS = Store("plans", (_RUNTIME.parent,), most_files=2_000, most_bytes=2**29)


def _checksum(key: str, entry: bytes) -> bytes:
    return hashlib.sha256(key.encode() + entry).digest()


@functools.cache
def _fingerprint(folders: tuple[Path, ...]) -> bytes:
    sources = sorted(file for each in folders for file in _python_files(each))
    platform = repr((cpu.TRIPLE, cpu.NAME, cpu.FEATURES, llvmlite.__version__))
    return hashlib.sha256(platform.encode() + b"".join(map(_hash_file, sources))).digest()


def _python_files(top: Path) -> Iterator[str]:
    """A process's first result waits for this, and pathlib takes three times as long."""
    for place, folders, names in os.walk(top):
        folders[:] = (name for name in folders if name != "__pycache__")
        yield from (place + os.sep + name for name in names if name.endswith(".py"))


@functools.cache
def _hash_file(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return hashlib.sha256(file.read()).digest()
    except OSError:  # code of unknown source must never match an earlier run's
        return os.urandom(_CHECKSUM_BYTES)
