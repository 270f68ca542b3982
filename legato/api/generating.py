"""`generate`: a language model's answer, token by token."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from legato.api.keywords import filled, takes_fields
from legato.api.model import Model
from legato.api.session import Session
from legato.autodiff.forward import Forward
from legato.data.metadata import stored_preprocessing
from legato.data.prompts import Prompt, Question
from legato.data.reading import Reading
from legato.errors import InputError, LegatoError, about, warn
from legato.frontends import files
from legato.inputs.decoding import Decoder, first_layers
from legato.inputs.feeding import required_inputs
from legato.ir import Graph
from legato.messages import require_number

MAX_NEW_TOKENS = 256
# A session's first layers, for its next question.
_typed: WeakKeyDictionary[Session, Graph] = WeakKeyDictionary()


@dataclass(frozen=True)
class GenerateOptions:
    system: str | None = None
    raw: bool = False
    max_new_tokens: int | None = None
    temperature: float = 0
    top_p: float = 1
    seed: int | None = None
    tokenizer: str | os.PathLike[str] | None = None
    threads: int | None = None

    def __post_init__(self) -> None:
        require_number("--max-new-tokens", self.max_new_tokens, 1)
        require_number("--temperature", self.temperature, 0)
        require_number("--seed", self.seed, 0)
        if not 0 < self.top_p <= 1:
            raise LegatoError(f"--top-p must be above 0 and at most 1, not {self.top_p}")
        if self.top_p < 1 and not self.temperature:
            raise LegatoError("--top-p applies to sampling, so give a --temperature too")


class Answer(NamedTuple):
    text: str
    prompt_tokens: int
    new_tokens: int  # with the end token
    is_complete: bool  # whether the model ended it
    caveat: str | None = None


@takes_fields(GenerateOptions)
def generate(
    model: files.Source | Model | Session,
    prompt: Question,
    *,
    on_text: Callable[[str], object] | None = None,
    **keywords: Any,
) -> str:
    """A language model's answer to a text, or to a list of messages.

    `on_text` gets each piece as it comes. The other keywords are the flags of `legato generate`.
    A `Session` saves loading the model for each question.
    """
    found = answer(model, prompt, filled(GenerateOptions, keywords), on_text)
    if found.caveat:
        warn(found.caveat)
    return found.text


def answer(
    model: files.Source | Model | Session,
    question: Question,
    options: GenerateOptions,
    on_text: Callable[[str], object] | None,
) -> Answer:
    session = model if isinstance(model, Session) else Session(model, options.threads)
    with about(session.source):
        reading = _reading(session, options)
        prompt = Prompt(question, options.system, options.raw, reading)
        decoder = Decoder(session.run, session.module.graph, reading.tokens)
        limit = min(filter(None, (decoder.capacity, reading.most_tokens)), default=None)
        if limit is not None and len(prompt.ids) > limit:
            raise InputError(
                f"the prompt has {len(prompt.ids)} tokens, and the model takes {limit}"
            )
        return _write(decoder, prompt, limit, options, on_text)


def _reading(session: Session, options: GenerateOptions) -> Reading:
    module = session.module
    if session not in _typed:
        _typed[session] = Forward(replace(module, graph=first_layers(module.graph))).build()
    graph = _typed[session]
    return Reading(
        graph,
        list(required_inputs(graph).values()),
        None if session.source is None else Path(session.source),
        stored_preprocessing(module),
        tokenizer=None if options.tokenizer is None else Path(options.tokenizer),
    )


def _write(
    decoder: Decoder,
    prompt: Prompt,
    limit: int | None,
    options: GenerateOptions,
    on_text: Callable[[str], object] | None,
) -> Answer:
    """`limit` is the most tokens that the model can read."""
    ids, pieces, start = list(prompt.ids), list[str](), len(prompt.ids)
    most, random = options.max_new_tokens or MAX_NEW_TOKENS, np.random.default_rng(options.seed)

    def show(piece: str) -> None:
        pieces.append(piece)
        if on_text is not None and piece:
            on_text(piece)

    while len(ids) < start + most and (limit is None or len(ids) <= limit):
        logits = decoder.next_logits(ids)
        prompt.require_scores_of_tokens(len(logits))
        ids.append(_next_token(logits, options, random))
        if ids[-1] in prompt.end_tokens:
            break
        show(prompt.detokenizer.add(ids[-1]))
    show(prompt.detokenizer.rest())
    count, is_complete = len(ids) - start, ids[-1] in prompt.end_tokens
    caveat = None if is_complete else _why_cut_off(count, limit, options)
    return Answer("".join(pieces), start, count, is_complete, caveat)


def _why_cut_off(count: int, limit: int | None, options: GenerateOptions) -> str | None:
    """None if the user asked for just so many tokens."""
    if count == options.max_new_tokens:
        return None
    if count == MAX_NEW_TOKENS and options.max_new_tokens is None:
        return f"the answer is cut off after {count} tokens; --max-new-tokens allows more"
    return f"the answer is cut off, since the model reads only {limit} tokens"


def _next_token(logits: np.ndarray, options: GenerateOptions, random: np.random.Generator) -> int:
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        raise LegatoError(f"it gives a token the score {logits[best]}")
    if not options.temperature:
        return best
    weights = np.exp((logits.astype(np.float64) - float(logits[best])) / options.temperature)
    if options.top_p < 1:
        falling = np.sort(weights)[::-1]
        totals = np.cumsum(falling)
        weights[weights < falling[np.searchsorted(totals, options.top_p * totals[-1])]] = 0
    return int(random.choice(len(weights), p=weights / weights.sum()))
