"""A model's chat template, which transformers renders, and where the answers lie in its text."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from legato.data.companions import TEMPLATE, TOKENIZER_CONFIG
from legato.data.hugging_face import transformers_module
from legato.data.reading import Reading
from legato.errors import InputError, LegatoError, warn
from legato.messages import suggestion

Message = dict[str, Any]
ASSISTANT = "assistant"
_ROLES = ("system", "user", ASSISTANT, "tool")
_MARK = "8127405963150872"  # stands in for a message; no escaping or change of case alters digits
_CLOCK = re.compile(r"""strftime_now\(\s*(['"])([^'"\\]*)\1\s*\)""")


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None


class ChatTemplate:
    """`named_tokens` are those that it may use, such as `eos_token`."""

    def __init__(
        self,
        by_name: Mapping[str, str],
        source: str,
        named_tokens: Mapping[str, str],
        now: datetime,
    ) -> None:
        if not isinstance(by_name.get("default"), str):
            raise LegatoError(f"{source}: none of its chat templates is called 'default'")
        self._by_name = {name: _at_time(text, now) for name, text in by_name.items()}
        self.source, self._named_tokens = source, named_tokens
        self._shown: set[tuple[str, ...]] = set()  # the orders of roles that have been checked
        module = transformers_module("transformers.utils.chat_template_utils", "a chat", "text")
        self._render = module.render_jinja_template

    @classmethod
    def of(cls, reading: Reading, named_tokens: Mapping[str, str]) -> "ChatTemplate | None":
        companions = reading.companions
        if file := companions.find(TEMPLATE):
            return cls({"default": file.text}, file.source, named_tokens, reading.now)
        file = companions.find(TOKENIZER_CONFIG)
        given = companions.settings(TOKENIZER_CONFIG).get("chat_template")
        if file is None or not given:
            return None
        if isinstance(given, list):
            given = {each.get("name"): each.get("template") for each in given}
        by_name = given if isinstance(given, dict) else {"default": given}
        return cls(by_name, file.source, named_tokens, reading.now)

    def render(self, chat: Chat, awaits_answer: bool = False) -> str:
        template = (chat.tools and self._by_name.get("tool_use")) or self._by_name["default"]
        try:
            (text,), _ = self._render(
                [chat.messages],
                tools=chat.tools,
                chat_template=template,
                add_generation_prompt=awaits_answer,
                **self._named_tokens,
            )
        except Exception as error:  # a template may raise anything
            raise InputError(f"the chat template in {self.source} fails: {error}") from None
        return text

    def require_shown(self, chat: Chat) -> None:
        """Some templates pass over the roles that they do not know, or a content that is a text."""
        if (roles := tuple(message["role"] for message in chat.messages)) in self._shown:
            return
        marked = [
            message if message["role"] == ASSISTANT else message | {"content": f"{_MARK}{index:06}"}
            for index, message in enumerate(chat.messages)
        ]
        text = self.render(Chat(marked, chat.tools))
        for index, role in enumerate(roles):
            if role != ASSISTANT and f"{_MARK}{index:06}" not in text:
                found = f"the chat template in {self.source} leaves out a message of the '{role}'"
                if role == "user":
                    raise InputError(found)
                warn(f"{found}; for the model to see it, put it into the user's")
        self._shown.add(roles)

    def answer_span(self, chat: Chat, text: str, index: int) -> tuple[int, int]:
        """The characters of a chat's `text` that the model would write as one of its messages.

        Templates may spell a turn by what follows it, so the start of a chat need not give the
        start of its text. The message is found as what changes when a mark takes its place.
        """
        before, after = chat.messages[:index], chat.messages[index + 1 :]
        marked = [*before, {"role": ASSISTANT, "content": _MARK}, *after]
        head, mark, tail = self.render(Chat(marked, chat.tools)).partition(_MARK)
        if not mark:
            raise InputError(f"the chat template in {self.source} leaves out message {index + 1}")
        start = _shared_start(text, head)
        end = len(text) - _shared_start(text[start:][::-1], tail[::-1])
        # The model also writes what comes between the prompt and the content.
        prompt = self.render(Chat(before, chat.tools), awaits_answer=True) if before else text
        return (min(start, len(prompt)) if text.startswith(prompt) else start), end

    def checked(self, given: Any) -> list[Message]:
        """A user's messages, each with a role that the template knows, and a text."""
        if not isinstance(given, Sequence) or isinstance(given, str) or not given:
            raise InputError(
                'a chat must be a list of messages, each with a "role" and a "content"'
            )
        return [self._checked(message, f"message {n}") for n, message in enumerate(given, 1)]

    def _checked(self, given: Any, name: str) -> Message:
        if not isinstance(given, Mapping) or not isinstance(role := given.get("role"), str):
            raise InputError(f'{name} must have a "role" and a "content", and is {given!r:.80}')
        if role not in _ROLES and not self._mentions(role):
            raise InputError(f"{name} has the role '{role}'{suggestion(role, _ROLES)}")
        message = {key: value for key, value in given.items() if value is not None}
        if isinstance(content := message.get("content"), list) and all(map(_is_text, content)):
            content = message["content"] = "".join(part["text"] for part in content)
        if not isinstance(content, str) and (content is not None or "tool_calls" not in message):
            raise InputError(f'the "content" of {name} must be a text, and is {content!r:.80}')
        return message

    def _mentions(self, role: str) -> bool:
        quoted = f"'{role}'", f'"{role}"'
        return any(word in text for text in self._by_name.values() for word in quoted)


def _at_time(template: str, now: datetime) -> str:
    """With the date written out. transformers would tell it the time of each rendering."""
    return _CLOCK.sub(lambda call: json.dumps(now.strftime(call[2])), str(template))


def _is_text(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _shared_start(text: str, other: str) -> int:
    """The number of characters with which both begin."""
    if text.startswith(other):
        return len(other)
    return next((n for n, (a, b) in enumerate(zip(text, other)) if a != b), len(text))
