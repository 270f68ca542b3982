"""The files that say how a model is fed, such as its tokenizer and its image processor's settings.

They lie beside a model in Hugging Face's layout. A tuned model carries them within itself, and
then nothing that lies beside it counts.
"""

import contextlib
import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from legato.errors import LegatoError, about
from legato.frontends.formats import decode
from legato.frontends.ledger import note_input

TOKENIZER, TEMPLATE = "tokenizer.json", "chat_template.jinja"
TOKENIZER_CONFIG, SPECIAL_TOKENS = "tokenizer_config.json", "special_tokens_map.json"
CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
GENAI_CONFIG = "genai_config.json"
PROCESSOR, IMAGE_PROCESSOR = "processor_config.json", "preprocessor_config.json"

TOKENIZER_FILES = (TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, TEMPLATE)
_TEXT_FILES = (*TOKENIZER_FILES, GENERATION_CONFIG, GENAI_CONFIG)
_IMAGE_FILES = (PROCESSOR, IMAGE_PROCESSOR)
# Many programs have a config.json, so no more of one than this gets into a model.
_CONFIG_KEYS = (
    "model_type", "pad_token_id", "bos_token_id", "eos_token_id", "max_position_embeddings",
    "id2label",
)  # fmt: skip


class Companion(NamedTuple):
    text: str
    source: str  # for messages


class Companions:
    """`tokenizer` is a file or a folder that the user names, and goes before the model's own."""

    def __init__(
        self, model: Path | None, carried: Mapping[str, str], tokenizer: Path | None = None
    ) -> None:
        self._model, self._carried = model, carried
        self._tokenizer = tokenizer / TOKENIZER if tokenizer and tokenizer.is_dir() else tokenizer
        self._found: dict[str, Companion | None] = {}

    def find(self, name: str) -> Companion | None:
        if name not in self._found:
            self._found[name] = self._search(name)
        return self._found[name]

    def _search(self, name: str) -> Companion | None:
        if self._tokenizer is None or name in _IMAGE_FILES:
            return self._own(name)
        if name == TOKENIZER:
            return _read(self._tokenizer)
        own = None if name in _TEXT_FILES and self._replaces_tokenizer else self._own(name)
        named = self._tokenizer.with_name(name)
        if name == GENAI_CONFIG or not named.is_file():  # that config is about one graph
            return own
        return _read(named) if own is None or name in TOKENIZER_FILES else own

    @cached_property
    def _replaces_tokenizer(self) -> bool:
        """Then the files that go with the model's own tokenizer do not count."""
        own, named = self._own(TOKENIZER), self.find(TOKENIZER)
        return own is not None and named is not None and own.text != named.text

    def _own(self, name: str) -> Companion | None:
        if self._carried:
            text = self._carried.get(name)
            return None if text is None else Companion(text, f"the model's own {name}")
        file = beside(self._model, name)
        if file is None or self._model is None:
            return None
        # The parent's files are another model's, unless this one depends on the parent.
        folder, kin = self._model.absolute().parent, (TOKENIZER, *_IMAGE_FILES)
        homes = {found.parent for each in kin if (found := beside(self._model, each))}
        is_ours = folder.name == "onnx" or file.parent == folder or homes == {file.parent}
        return _read(file) if is_ours or name in kin else None

    def settings(self, name: str) -> dict[str, Any]:
        """What a JSON file holds, or nothing if there is none."""
        try:
            found = self.find(name)
            return {} if found is None else _parsed(found)
        except LegatoError:
            if name == CONFIG:  # some other program's
                return {}
            raise

    def to_carry(self, for_texts: bool, for_images: bool) -> dict[str, str]:
        """One that is unreadable is left out: it would have been refused if the data needed it."""
        files = {}
        for name in _TEXT_FILES * for_texts + _IMAGE_FILES * for_images:
            with contextlib.suppress(LegatoError):
                if (found := self.find(name)) and (name == TEMPLATE or _parsed(found)):
                    files[name] = found.text
        if not files.keys() & {TOKENIZER, *_IMAGE_FILES}:
            return dict(self._carried)
        config = {key: value for key, value in self.settings(CONFIG).items() if key in _CONFIG_KEYS}
        return {**files, CONFIG: json.dumps(config)}


def beside(model: Path | None, name: str) -> Path | None:
    """A file in the model's folder, or in its parent, as when the model lies in `onnx/`."""
    folders = () if model is None else model.absolute().parents[:2]
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def _read(path: Path) -> Companion:
    note_input(path)
    try:
        return Companion(decode(path.read_bytes()), str(path))
    except OSError as error:
        raise LegatoError(f"{path}: cannot read it: {error.strerror}") from None
    except UnicodeDecodeError:
        raise LegatoError(f"{path}: it is not text in UTF-8") from None


def _parsed(file: Companion) -> dict[str, Any]:
    with about(file.source):
        try:
            found = json.loads(file.text)
        except ValueError as error:
            raise LegatoError(f"it is not JSON: {error}") from None
        if not isinstance(found, dict):
            raise LegatoError("it is not a JSON object")
        return found
