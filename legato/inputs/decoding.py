"""A decoder's calls on one growing text: what each is fed, and how its cache goes round.

| The model has | A call gets |
|---|---|
| a cache | the tokens that it has not seen; one at a time, if it takes no more |
| a cache and a mask of one fixed length | the same, and both fill from the left |
| no cache | the whole text, padded on the right if its length is fixed |
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from legato.errors import UnsupportedError
from legato.inputs.tokens import TokenInputs, TokenRole, Tokens, past_axis
from legato.ir import Arrays, Graph, Tensor, dims

Run = Callable[[list[str], Arrays], list[np.ndarray]]  # as a session's

# The parts of their names in which a cache and its next value differ.
_TENSES = re.compile(r"(past|present)(_key_values)?|new|next|out(put)?|in(put)?|[\W_]")


def _logits_name(graph: Graph) -> str:
    names = [str(y.name) for y in graph.outputs]
    return next((name for name in names if "logits" in name.lower()), names[0])


def cache_outputs(graph: Graph, caches: Sequence[str] = ()) -> dict[str, str]:
    """For each input of the cache, the output with its next value: by name, or else by order."""
    caches = caches or [str(x.name) for x in TokenInputs(graph).of_role(TokenRole.CACHE)]
    outputs = [str(y.name) for y in graph.outputs if y.name != _logits_name(graph)]
    by_stem = {_TENSES.sub("", name.lower()): name for name in outputs}
    found = [by_stem.get(_TENSES.sub("", name.lower()), "") for name in caches]
    if all(found) and len(set(found)) == len(caches):
        return dict(zip(caches, found))
    if len(outputs) != len(caches):
        raise UnsupportedError(f"cannot tell which output is fed back as the cache '{caches[0]}'")
    return dict(zip(caches, outputs))


def _first_alike(graph: Graph) -> dict[str, str]:
    """For each input of the cache, the first that is declared with the same type."""
    firsts: dict[str, str] = {}
    return {
        str(x.name): firsts.setdefault(f"{x.dtype} {dims.show(x.shape)}", str(x.name))
        for x in TokenInputs(graph).of_role(TokenRole.CACHE)
    }


def first_layers(graph: Graph) -> Graph:
    """As much as tells the sizes of the tables and the cache. Typing the rest takes seconds."""
    presents = cache_outputs(graph)
    wanted = {presents[name] for name in _first_alike(graph).values()}
    return replace(
        graph, outputs=[y for y in graph.outputs if y.name in wanted or not wanted]
    ).pruned()


class Decoder:
    def __init__(self, run: Run, graph: Graph, tokens: TokenInputs) -> None:
        """`tokens` are those of the graph's `first_layers`, typed."""
        assert tokens.ids is not None
        self._run, self._tokens, self._presents = run, tokens, cache_outputs(graph)
        self._outputs = [_logits_name(graph), *self._presents.values()]
        self._inputs = [tokens.ids, *(x for x in tokens.roles if x.name not in self._presents)]
        alike, none = _first_alike(graph), np.zeros((1, 0), np.int64)
        typed = (x for x in tokens.roles if x.name in alike.values())
        empty = tokens.filled(Tokens(none, none, none), typed)
        self._cache = {name: empty[first] for name, first in alike.items()}
        self._seen = 0  # the tokens in the cache
        self.capacity = _fixed_cache_length(tokens) if alike else tokens.fixed_length

    def next_logits(self, text: Sequence[int]) -> np.ndarray:
        """The scores of the token that follows. `text` goes on from that of the last call."""
        if not self._cache:
            return self._call(text, self.capacity or len(text))
        step = self._tokens.fixed_length or len(text)
        for start in range(self._seen, len(text), step):
            new = text[start : start + step]
            logits = self._call(new, len(new))
            self._seen += len(new)
        return logits

    def _call(self, new: Sequence[int], length: int) -> np.ndarray:
        ids = np.array([[*new, *[0] * (length - len(new))]])
        mask = np.arange(length)[None] < len(new)
        tokens = Tokens(ids, mask, np.zeros_like(ids), np.ones((1, self._seen), bool))
        feeds = self._tokens.filled(tokens, self._inputs)
        if self._cache and self.capacity and self._tokens.mask is not None:
            name = str(self._tokens.mask.name)
            feeds[name] = np.pad(feeds[name], ((0, 0), (0, self.capacity - feeds[name].shape[1])))
        logits, *cache = self._run(self._outputs, feeds | self._cache)
        self._cache = dict(zip(self._presents, cache))
        if logits.ndim not in (2, 3) or logits.dtype.kind in "iub":
            raise UnsupportedError(f"its output '{self._outputs[0]}' holds no scores of tokens")
        rows = logits.reshape(-1, logits.shape[-1])  # some models give only the last
        if len(rows) <= (padding := length - len(new)):
            raise UnsupportedError(
                f"it takes {length} tokens, and scores only what follows the last"
            )
        return rows[-1 - padding]


def _fixed_cache_length(tokens: TokenInputs) -> int | None:
    if tokens.fixed_length not in (None, 1):
        found = f"it has a cache, and takes exactly {tokens.fixed_length} tokens"
        raise UnsupportedError(f"{found}; generating needs a model that takes one, or any number")
    length = _last_size(tokens.mask)
    if length is None or tokens.cache is None:
        return None
    if tokens.cache.shape[past_axis(tokens.cache)] != length:
        found = f"its mask has the fixed length {length}, and its cache another"
        raise UnsupportedError(f"{found}; generate with the model that has free lengths")
    return length


def _last_size(x: Tensor | None) -> int | None:
    size = x.shape[-1] if x is not None and x.known_shape else None
    return size if isinstance(size, int) else None
