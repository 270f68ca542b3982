"""What `legalize(split=True)` returns."""

from __future__ import annotations

import os
import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from legato.errors import LegatoError
from legato.frontends import sidecars
from legato.frontends.atomic import discard, real_path
from legato.frontends.ledger import require_unread

if TYPE_CHECKING:
    from legato.api.model import Model

_PART_FILE = re.compile(r"\d{2,}-(device|host)\.onnx")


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
                for stale in self._replaced(real_path(folder), os.listdir(draft)):
                    discard(stale)
                for file in Path(draft).iterdir():
                    file.replace(folder / file.name)
        except OSError as error:
            raise LegatoError(f"cannot write the parts to {folder}: {error.strerror}") from None
        return [folder / f"{name}.onnx" for name in self]

    def _replaced(self, folder: Path, new: list[str]) -> list[Path]:
        """The old parts and their weights, if nothing else needs them or the `new` names."""
        parts = [file for file in folder.iterdir() if _PART_FILE.fullmatch(file.name)]
        sources = {Path(model.source) for model in self.values() if model.source}
        sources.update(*(model.module.weight_files.values() for model in self.values()))
        for part in parts:
            require_unread(part, sources)
        taken = sidecars.named_in(folder, but_for=parts)
        stale = [*parts, *set().union(*map(sidecars.held_by, parts)) - taken]
        for file in (folder / name for name in new):
            if file in taken or (file.exists() and file not in stale):
                cause = f"another model may need {file.name}; choose another folder"
                raise LegatoError(f"cannot write the parts to {folder}: {cause}")
        return stale
