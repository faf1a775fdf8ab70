import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from ._types import ANY, tuple_of, value_type

P = ParamSpec("P")
T = TypeVar("T")


class Procedure(Generic[P, T]):
    """The name and the type of a function that runs on a worker, in Python or in C++. `procedure` makes one."""

    def __init__(self, body: Callable[P, T], name: str | None = None) -> None:
        """Raises `TypeError` for an annotation that is no value."""
        declared = inspect.signature(body)
        parameters = list(declared.parameters.values())
        if inspect.iscoroutinefunction(body) or any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
            raise TypeError("a procedure is a plain function with a fixed number of parameters")
        hints = typing.get_type_hints(body)
        kinds = [value_type(hints.get(each.name, Any)) for each in parameters]
        functools.update_wrapper(self, body)
        self.name = name or body.__name__
        self._body = body
        self._declared = declared
        self._keywords = [each.name for each in parameters if each.kind == each.KEYWORD_ONLY]
        self._arguments = tuple_of(kinds)
        self._result = value_type(hints["return"]) if "return" in hints else ANY
        is_typed = self._arguments.signature and self._result.signature
        # As the two sides compare it. It is empty, and fits any, if a type is not known.
        self.signature = (
            f"({', '.join(kind.signature for kind in kinds)}) -> {self._result.signature}" if is_typed else ""
        )

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs its body here."""
        return self._body(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Procedure {self.name}{self.signature}>"

    def _in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        if not kwargs and not self._keywords and len(args) == len(self._declared.parameters):
            return args
        bound = self._declared.bind(*args, **kwargs)
        bound.apply_defaults()
        return tuple(bound.arguments.values())

    def _apply(self, arguments: tuple[Any, ...]) -> object:
        positional = len(arguments) - len(self._keywords)
        body: Callable[..., T] = self._body
        return body(*arguments[:positional], **dict(zip(self._keywords, arguments[positional:], strict=True)))


def procedure(body: Callable[P, T], name: str | None = None) -> Procedure[P, T]:
    """A decorator that makes a `Procedure` of a function, with the signature that its annotations give.

    A worker runs it once it is in its `Registry`. To call one that is written in C++, leave the body empty.
    """
    return Procedure(body, name)
