"""A model's tokenizer, and how its makers pad and cut texts.

`tokenizer.json` rules as it stands, and the configs beside it say what it does not. The settings
that a tuned model has stored go before both.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from legato.data.companions import (
    CONFIG,
    GENAI_CONFIG,
    GENERATION_CONFIG,
    SPECIAL_TOKENS,
    TOKENIZER,
    TOKENIZER_CONFIG,
    Companion,
)
from legato.data.reading import Reading
from legato.errors import InputError, LegatoError, about
from legato.messages import require_choice

_SIDES = ("left", "right")
_STRATEGIES = ("longest_first", "only_first", "only_second")


class Encoded(NamedTuple):
    ids: np.ndarray
    types: np.ndarray
    taught: np.ndarray | None = None  # whether each token is to be learned, if not all are


@dataclass(frozen=True)
class TokenSettings:
    """Under the names that transformers gives them."""

    pad_token_id: int | None  # None is the one that tokenizer.json suggests
    padding_side: str
    padded_length: int | None
    pad_to_multiple_of: int | None
    truncation_side: str
    truncation_strategy: str
    first_position: int

    def __post_init__(self) -> None:
        require_choice("padding_side", self.padding_side, _SIDES)
        require_choice("truncation_side", self.truncation_side, _SIDES)
        require_choice("truncation_strategy", self.truncation_strategy, _STRATEGIES)


class _Loaded(NamedTuple):
    tokenizer: Any  # which does not pad
    padding: dict[str, Any]  # as the file has it
    truncation: dict[str, Any]


class Tokenizing:
    """`tokenizer` neither pads nor cuts. It is shared, and must not be changed."""

    def __init__(self, reading: Reading) -> None:
        self._reading, self._companions = reading, reading.companions
        _require_only_tokens(reading)
        if (file := self._companions.find(TOKENIZER)) is None:
            where = "in the model or beside it"
            raise LegatoError(f"there is no tokenizer.json {where}; name one with --tokenizer")
        _require_tokenizers()
        self.file = file
        self.tokenizer, self._padding, self._truncation = _loaded(file)
        self.config = self._companions.settings(TOKENIZER_CONFIG)
        ids = reading.tokens.ids
        self.rows = None if ids is None else reading.table_sizes.get(ids)  # of the embedding

    @functools.cached_property
    def settings(self) -> TokenSettings:
        try:
            stored = self._reading.preprocessing.get("tokens")
            settings = TokenSettings(**stored) if stored else self._published_settings()
        except TypeError as error:
            raise LegatoError(f"the model's stored preprocessing is damaged: {error}") from None
        if settings.pad_token_id is None:
            return replace(settings, pad_token_id=self._first_known(*self._suggested_padding(), 0))
        return settings

    def _published_settings(self) -> TokenSettings:
        """A model that gives a result for each token is always padded on the right.

        That moves none of its positions, and is what fused attention expects. Padding beyond the
        longest text matters only to a model that has no mask.
        """
        reading, padding, truncation = self._reading, self._padding, self._truncation
        side = padding.get("direction") or self.config.get("padding_side") or "right"
        outputs = (y.tensor for y in reading.graph.outputs)
        pools_tokens = any(len(y.known_shape or ()) in (1, 2) for y in outputs)
        sees_padding = pools_tokens and reading.tokens.mask is None
        return TokenSettings(
            pad_token_id=self._first_known(
                self._companions.settings(CONFIG).get("pad_token_id"),  # the graph may look for it
                self._id_of("pad_token"),
                *self._suggested_padding(),
                *self.end_tokens,
            ),
            padding_side=side if pools_tokens else "right",
            padded_length=padding.get("length") if sees_padding else None,
            pad_to_multiple_of=padding.get("pad_to_multiple_of") if sees_padding else None,
            truncation_side=(
                truncation.get("direction") or self.config.get("truncation_side") or "right"
            ),
            truncation_strategy=truncation.get("strategy", _STRATEGIES[0]),
            first_position=reading.tokens.first_position,
        )

    def _suggested_padding(self) -> Iterator[int | None]:
        yield self._padding.get("pad_id")
        yield from map(self.tokenizer.token_to_id, ("<pad>", "[PAD]"))

    def _first_known(self, *tokens: Any) -> int | None:
        return next(filter(self._is_known, tokens), None)

    def _is_known(self, token: Any) -> bool:
        return isinstance(token, int) and token >= 0 and (self.rows is None or token < self.rows)

    def require_known(self, ids: np.ndarray, place: str) -> None:
        if not len(ids):
            raise InputError(f"{place}: the text has no tokens")
        if not self._is_known(token := int(ids.max())):
            found = f"{place}: token {token} is out of range, as the model has {self.rows}"
            raise InputError(f"{found}; is {self.file.source} its tokenizer?")

    def usual_length(self, otherwise: int) -> int:
        """The length to which texts are cut by default."""
        positions = self._companions.settings(CONFIG).get("max_position_embeddings")
        limits = (
            self._truncation.get("max_length") or otherwise,
            self.config.get("model_max_length"),
            positions - self._reading.tokens.first_position if isinstance(positions, int) else None,
        )
        return min(limit for limit in limits if isinstance(limit, int) and limit > 0)

    def cutting(self, length: int) -> Any:
        """A tokenizer that cuts texts, and keeps their special tokens."""
        how = length, self.settings.truncation_strategy, self.settings.truncation_side
        return _loaded(self.file, how).tokenizer

    @functools.cached_property
    def named_tokens(self) -> dict[str, str]:
        """Such as `bos_token` and `eos_token`, with their texts."""
        named = {}
        for name in ("bos_token", "eos_token"):
            for token in self._numbered(f"{name}_id")[:1]:
                named[name] = self.tokenizer.id_to_token(token)
        for config in (self._companions.settings(SPECIAL_TOKENS), self.config):
            for name, given in config.items():
                text = given.get("content") if isinstance(given, dict) else given
                if name.endswith("_token") and isinstance(text, str):
                    named[name] = text
        return {name: text for name, text in named.items() if text}

    def _id_of(self, name: str) -> int | None:
        text = self.named_tokens.get(name)
        return None if text is None else self.tokenizer.token_to_id(text)

    def _numbered(self, key: str) -> list[int]:
        """The tokens that the model's configs give under a key."""
        generation, config, genai = map(
            self._companions.settings, (GENERATION_CONFIG, CONFIG, GENAI_CONFIG)
        )
        tokens: list[Any] = []
        for given in (generation.get(key), config.get(key), genai.get("model", {}).get(key)):
            tokens += given if isinstance(given, list) else [given]
        return list(filter(self._is_known, tokens))

    @functools.cached_property
    def end_tokens(self) -> list[int]:
        """Those that end a text. The first is the one to write."""
        own = self._id_of("eos_token")
        return ([] if own is None else [own]) + self._numbered("eos_token_id")

    @functools.cached_property
    def control_tokens(self) -> set[int]:
        """Those that are no text."""
        added = self.tokenizer.get_added_tokens_decoder()
        return {*self.end_tokens, *(number for number, token in added.items() if token.special)}

    def encode(self, text: str, add_special_tokens: bool = True) -> Any:
        try:
            return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        except Exception as error:  # it raises plain Exceptions
            raise InputError(f"cannot tokenize it: {error}") from None


def _require_only_tokens(reading: Reading) -> None:
    tokens = reading.tokens
    if tokens.ids is None:
        raise InputError("the model has no input of token numbers, so it takes no text")
    if unknown := [x for x in reading.inputs if x is not tokens.ids and x not in tokens.roles]:
        remedy = "such a model takes arrays, as in an .npz"
        raise InputError(f"a text cannot fill the input '{unknown[0].name}'; {remedy}")


def _require_tokenizers() -> None:
    remedy = 'pip install "tokenizers<1"'
    try:
        import tokenizers
    except ImportError:
        raise LegatoError(f"text needs tokenizers, of the extra `text`: {remedy}") from None
    if not tokenizers.__version__.startswith("0."):
        raise LegatoError(f"tokenizers {tokenizers.__version__} is not supported: {remedy}")


@functools.lru_cache(maxsize=2)  # a large one takes seconds
def _loaded(file: Companion, cut: tuple[int, str, str] | None = None) -> _Loaded:
    from tokenizers import Tokenizer

    with about(file.source):
        try:
            tokenizer = Tokenizer.from_str(file.text)
        except Exception as error:  # it raises plain Exceptions
            raise LegatoError(f"it is not a tokenizer.json: {error}") from None
    loaded = _Loaded(tokenizer, tokenizer.padding or {}, tokenizer.truncation or {})
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if cut is not None:
        length, strategy, side = cut
        tokenizer.enable_truncation(length, strategy=strategy, direction=side)
    return loaded
