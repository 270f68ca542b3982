"""Functions whose keywords are the fields of records, so that an option is declared only there."""

import functools
import inspect
from collections.abc import Callable, Container, Mapping
from dataclasses import fields
from inspect import Parameter
from typing import Any, ParamSpec, TypeVar

from legato.messages import suggestion

P = ParamSpec("P")
T = TypeVar("T")


def takes_fields(
    *records: type, only: Container[str] | None = None
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """A function's `**keywords` take these fields and no others, and `help` lists them."""
    added = [
        Parameter(field.name, Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type)
        for record in records
        for field in fields(record)
        if field.init and (only is None or field.name in only)
    ]

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        written = inspect.signature(function)
        own = [each for each in written.parameters.values() if each.kind != Parameter.VAR_KEYWORD]
        signature = written.replace(
            parameters=own + [x for x in added if x.name not in written.parameters]
        )

        @functools.wraps(function)
        def checked(*args: P.args, **keywords: P.kwargs) -> T:
            for name in keywords:
                if name not in signature.parameters:
                    what = f"{function.__name__}() got an unexpected keyword argument '{name}'"
                    raise TypeError(what + suggestion(name, signature.parameters))
            return function(*args, **keywords)

        checked.__signature__ = signature  # type: ignore[attr-defined]
        return checked

    return decorate


def filled(record: type[T], keywords: Mapping[str, Any]) -> T:
    """A record of those keywords that are its fields."""
    names = {field.name for field in fields(record)}  # type: ignore[arg-type]
    return record(**{name: value for name, value in keywords.items() if name in names})
