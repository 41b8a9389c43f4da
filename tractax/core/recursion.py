"""Memoised recursion to any depth."""

from collections.abc import Callable, Generator
from typing import Any

type Recursion[Result] = Generator[tuple, Result, Result]
"""A function that, in place of calling itself, yields the arguments and is sent the result."""


def memoised[Result](step: Callable[..., Recursion[Result]]) -> Callable[..., Result]:
    """The function that `step` describes. Its stack is a list, and no call is made twice."""
    known: dict[tuple, Any] = {}

    def call(*arguments: Any) -> Result:
        stack, value = [] if arguments in known else [(arguments, step(*arguments))], None
        while stack:
            own, frame = stack[-1]
            try:
                while (wanted := frame.send(value)) in known:  # pyright: ignore[reportArgumentType]
                    value = known[wanted]
                stack.append((wanted, step(*wanted)))
                value = None
            except StopIteration as finished:
                value = known[own] = finished.value
                stack.pop()
        return known[arguments]

    return call
