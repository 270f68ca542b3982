"""A question for a language model as tokens, and its answer as text."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from legato.data.chats import encode_chat
from legato.data.detokenizing import Detokenizer
from legato.data.reading import Reading
from legato.data.templates import ASSISTANT, Chat, ChatTemplate
from legato.data.tokenizing import Tokenizing
from legato.errors import InputError

Question = str | Sequence[Mapping[str, Any]]  # a text, or the messages of a chat


class Prompt:
    """`ids` are what the model goes on from, until it writes one of `end_tokens`."""

    def __init__(
        self, question: Question, system: str | None, is_raw: bool, reading: Reading
    ) -> None:
        self.tokenizing = tokenizing = Tokenizing(reading)
        self.end_tokens = set(tokenizing.end_tokens)
        template = None if is_raw else ChatTemplate.of(reading, tokenizing.named_tokens)
        if template is not None:
            self.ids = self._chat_tokens(question, system, template)
        elif isinstance(question, str) and system is None:
            self.ids = tokenizing.encode(question).ids
        else:
            cause = "--raw leaves it out" if is_raw else "the model has none"
            raise InputError(f"messages and --system need a chat template, and {cause}")
        tokenizing.require_known(np.array(self.ids), "the prompt")

        # A continuation may begin with a space, which shows only after the text before it.
        self.detokenizer = Detokenizer(tokenizing.tokenizer, [] if template else self.ids)

    def _chat_tokens(
        self, question: Question, system: str | None, template: ChatTemplate
    ) -> list[int]:
        asked = [{"role": "user", "content": question}] if isinstance(question, str) else question
        messages = [] if system is None else [{"role": "system", "content": system}]
        messages += template.checked(asked)
        if messages[-1]["role"] == ASSISTANT:
            raise InputError("the last message is the assistant's, so there is nothing to answer")
        template.require_shown(Chat(messages))
        answered = Chat([*messages, {"role": ASSISTANT, "content": "Yes."}])
        # The configs do not always name the token with which the template ends an answer.
        with contextlib.suppress(InputError):
            taught = encode_chat(answered, [len(messages)], template, self.tokenizing)
            self.end_tokens.add(int(taught.ids[-1]))
        text = template.render(Chat(messages), awaits_answer=True)
        return self.tokenizing.encode(text, add_special_tokens=False).ids

    def require_scores_of_tokens(self, count: int) -> None:
        """A classifier or an encoder gives some other number of values for a token."""
        known = self.tokenizing.tokenizer.get_vocab_size(with_added_tokens=False)
        if count < min(known, self.tokenizing.rows or known):
            found = f"it gives {count} values, and not a score for each of {known} tokens"
            raise InputError(f"{found}, so it is no language model; try `legato predict`")
