"""What `legalize(split=True)` returns."""

from __future__ import annotations

import os
import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from legato.errors import LegatoError

if TYPE_CHECKING:
    from legato.api.model import Model

_PART_FILE = re.compile(r"\d{2,}-(device|host)\.onnx(\.data)?")


class Parts(dict[str, "Model"]):
    """Models by name, as `00-device` and `01-host`, in the order in which they run."""

    def save(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write each as NAME.onnx. They take the place of the parts that the folder had."""
        folder = Path(folder)
        if folder.exists() and not folder.is_dir():
            raise LegatoError(f"cannot write the parts to {folder}: it is not a folder")
        try:
            folder.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder, prefix=".parts") as draft:
                for name, model in self.items():
                    model.save(Path(draft, f"{name}.onnx"))
                for stale in (f for f in folder.iterdir() if _PART_FILE.fullmatch(f.name)):
                    stale.unlink()
                for file in Path(draft).iterdir():
                    file.replace(folder / file.name)
        except OSError as error:
            raise LegatoError(f"cannot write the parts to {folder}: {error.strerror}") from None
        return [folder / f"{name}.onnx" for name in self]
