"""The files that onnxruntime-genai wants beside a model, from those that a tuned one carries."""

import json
from pathlib import Path

from legato.data.companions import GENAI_CONFIG, TOKENIZER_FILES
from legato.data.metadata import carried_files
from legato.errors import warn
from legato.frontends import formats
from legato.frontends.atomic import atomic_write
from legato.ir import Module


def write_genai_files(module: Module, model: Path) -> None:
    """Their names are fixed, so a folder serves one model. Another's files are never replaced."""
    carried = carried_files(module)
    config = json.loads(carried.get(GENAI_CONFIG, "{}"))
    decoder = config.get("model", {}).get("decoder", {})
    if (
        "filename" not in decoder
        or not model.is_file()
        or formats.format_of(model) != formats.BINARY
    ):
        return
    decoder["filename"] = model.name
    texts = {name: carried[name] for name in TOKENIZER_FILES if name in carried}
    texts[GENAI_CONFIG] = json.dumps(config, indent=4)  # the last, since it makes the folder whole
    files = {model.with_name(name): text for name, text in texts.items()}
    if others := [file for file, text in files.items() if file.exists() and not _holds(file, text)]:
        found = f"{others[0]} is not that of {model.name}, and stays as it is"
        return warn(f"{found}; for onnxruntime-genai, write the model to a folder of its own")
    for file, text in files.items():
        if not file.exists():
            with atomic_write(file) as opened:
                opened.write(text.encode())


def _holds(file: Path, text: str) -> bool:
    try:
        found = formats.decode(file.read_bytes())
        return found == text or json.loads(found) == json.loads(text)
    except (OSError, ValueError):
        return False
