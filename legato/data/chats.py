"""Rows with `messages`, or a `prompt` and a `completion`. Only their answers are learned.

text     <user> Who? <end> \\n <assistant> Me. <end> \\n
taught   0      0    0     0  0           1   1     (cut off)
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from legato.data.reading import Reading
from legato.data.tables import Column, Table, is_empty
from legato.data.templates import ASSISTANT, Chat, ChatTemplate, Message
from legato.data.tokenizing import Encoded, Tokenizing
from legato.errors import InputError, about

_CHAT_ROLES = {"messages", "prompt", "completion"}


def holds_chats(table: Table, reading: Reading) -> bool:
    """A `text` goes first if the user names it, or if it comes with what it is to be mapped to."""
    roles, named = table.roles.keys(), reading.columns.keys()
    if reading.in_pairs or reading.is_streamed or reading.is_version_1 or "text" in named:
        return False
    if named & _CHAT_ROLES:
        return True
    return ("messages" in roles or roles >= {"prompt", "completion"}) and not (
        roles >= {"text", "label"} and reading.has_labels
    )


def encode_chats(
    table: Table, reading: Reading, tokenizing: Tokenizing
) -> tuple[list[Encoded], str]:
    """Each row's tokens, and in words how they were made."""
    template = ChatTemplate.of(reading, tokenizing.named_tokens)
    is_whole = "messages" in table.roles and not reading.columns.keys() & {"prompt", "completion"}
    columns = [
        table.role(role) for role in (["messages"] if is_whole else ["prompt", "completion"])
    ]
    cells = [list(_cells(column)) for column in columns]
    tools = list(_tools(table))
    encoded = []
    for place, row, its_tools in zip(table.places, zip(*cells), tools):
        with about(place):
            if template is None:
                encoded.append(_encode_plain(row, tokenizing))
            else:
                messages, answers = _conversation(row, template)
                chat = Chat(messages, its_tools)
                template.require_shown(chat)
                encoded.append(encode_chat(chat, answers, template, tokenizing))
    how = "with no chat template" if template is None else f"by the template in {template.source}"
    return encoded, f"chats, {how}: only the answers and their end tokens are scored"


def _cells(column: Column) -> Iterator[Any]:
    """A text that happens to read as JSON, such as "[1, 2]", stays a text."""
    for cell, value in zip(column.cells, column.values()):
        is_chat = isinstance(value, list) and value and isinstance(value[0], dict)
        if isinstance(cell, list | dict) or (is_chat and "role" in value[0]):
            yield value
        else:
            yield str(cell)


def _tools(table: Table) -> Iterator[list[Any] | None]:
    if (column := table.roles.get("tools")) is None:
        yield from [None] * len(table.places)
        return
    column.is_read = True
    filled = ["[]" if is_empty(cell) else cell for cell in column.cells]
    for row, tools in enumerate(Column(column.name, filled, column.places).values()):
        if not isinstance(tools, list):
            raise column.fault(row, "must be a list")
        yield tools or None


def _conversation(row: tuple[Any, ...], template: ChatTemplate) -> tuple[list[Message], list[int]]:
    """The messages, and which of them are to be learned."""
    if len(row) == 1:
        prompt, rest = [], template.checked(row[0])
    else:
        prompt, rest = (
            template.checked([{"role": role, "content": cell}] if isinstance(cell, str) else cell)
            for role, cell in zip(("user", ASSISTANT), row)
        )
    answers = [
        index
        for index, message in enumerate(rest, len(prompt))
        if message["role"] == ASSISTANT and message.get("weight") != 0
    ]
    if not answers:
        raise InputError(f"there is nothing to learn, as no message has the role '{ASSISTANT}'")
    return prompt + rest, answers


def encode_chat(
    chat: Chat, answers: list[int], template: ChatTemplate, tokenizing: Tokenizing
) -> Encoded:
    """Up to the end token of the last answer. If the template writes none, the model's is added."""
    chat = Chat(chat.messages[: answers[-1] + 1], chat.tools)
    text = template.render(chat)
    spans = [template.answer_span(chat, text, index) for index in answers]
    closing = len(text) - spans[-1][1]  # the characters that the template puts after an answer
    encoding = tokenizing.encode(text, add_special_tokens=False)
    ids, (starts, ends) = np.array(encoding.ids, np.int32), np.reshape(encoding.offsets, (-1, 2)).T
    is_control = np.isin(ids, list(tokenizing.control_tokens))
    taught = np.zeros(len(ids), bool)
    for start, end in spans:
        closers = np.flatnonzero(is_control & (ends > end) & (starts < end + closing))
        stop = closers[0] + 1 if len(closers) else np.count_nonzero(starts < end)
        taught[:stop] |= ends[:stop] > start
    if len(closers):
        return Encoded(ids[:stop], np.zeros(stop, np.uint8), taught[:stop])
    return _ended(ids[:stop].tolist(), taught[:stop].tolist(), tokenizing)


def _encode_plain(row: tuple[Any, ...], tokenizing: Tokenizing) -> Encoded:
    """The prompt is tokenized alone, as it is when the model is asked."""
    if len(row) == 1 or not all(isinstance(cell, str) for cell in row):
        remedy = "put a chat_template.jinja beside its tokenizer, or give a prompt and a completion"
        raise InputError(f"the model has no chat template for messages; {remedy} as texts")
    prompt = tokenizing.encode(row[0]).ids
    answer = _continuation(row[0], row[1], tokenizing)
    if answer and answer[-1] in tokenizing.end_tokens:
        answer.pop()
    return _ended(prompt + answer, [False] * len(prompt) + [True] * len(answer), tokenizing)


def _continuation(prompt: str, completion: str, tokenizing: Tokenizing) -> list[int]:
    """Many tokenizers put a space before a text, so a completion is tokenized after another.

    That is a newline where the prompt's last token would merge with the completion's first.
    """

    def ids(text: str) -> list[int]:
        return tokenizing.encode(text, add_special_tokens=False).ids

    for lead in (prompt, "\n"):
        start, whole = ids(lead), ids(lead + completion)
        if len(whole) > len(start) and whole[: len(start)] == start:
            return whole[len(start) :]
    return ids(completion)


def _ended(ids: list[int], taught: list[bool], tokenizing: Tokenizing) -> Encoded:
    if not tokenizing.end_tokens:
        remedy = 'name it as "eos_token" in a tokenizer_config.json beside the tokenizer'
        raise InputError(f"the token that ends an answer is not known; {remedy}")
    tokens = np.array([*ids, tokenizing.end_tokens[0]], np.int32)
    return Encoded(tokens, np.zeros(len(tokens), np.uint8), np.array([*taught, True]))
