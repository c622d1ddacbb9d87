"""Options are declared once, as fields in `settings.py` and `commands.py`. This is how the doors read them.

A field gives an option's name, type, bounds and default, and the docstring under it says what it does. Every
option reaches Python and the WebSocket, and every setting reaches files, variables and `--set`. A mark in
the field's annotation offers it at a further door:

    max_steps: Annotated[Steps, PER_TURN, AT_RUN_TIME] = 50

`python -m tools.generate` then rewrites what cannot be read at run time: the Python API's keyword types, the
browser's types and the reference.
"""

import ast
import inspect
import sys
from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import cache
from itertools import pairwise
from typing import Annotated, Any, NamedTuple, TypeVar, cast, get_args, get_origin

import msgspec
from msgspec import Struct

S = TypeVar("S", bound=Struct)


class Offer(Enum):
    """A mark that offers an option at a further door."""

    PER_TURN = auto()
    """A top-level setting that a turn may override."""
    AT_RUN_TIME = auto()
    """A setting, or a whole section, that `configure` and `/api/config` may change."""
    TO_SELECT = auto()
    """A key of `verify` that `select` and the tool `verifier_select` take too."""
    TO_VERIFY_ANSWER = auto()
    """A key of `verify` that the tool `verify_answer` takes."""
    AS_FLAG = auto()
    """A key of `verify` that is a flag of `turnward ask`."""
    TO_PROXY = auto()
    """A turn's option that a proxied request may set in its `turnward` field."""
    TO_MCP = auto()
    """A turn's option that every MCP tool takes beside its own arguments."""


PER_TURN = Offer.PER_TURN
AT_RUN_TIME = Offer.AT_RUN_TIME
TO_SELECT = Offer.TO_SELECT
TO_VERIFY_ANSWER = Offer.TO_VERIFY_ANSWER
AS_FLAG = Offer.AS_FLAG
TO_PROXY = Offer.TO_PROXY
TO_MCP = Offer.TO_MCP


class Option(NamedTuple):
    """One field of a section of the settings, or of a command."""

    name: str
    type: Any
    """With its bounds, and without its marks."""
    default: Any
    """`msgspec.NODEFAULT` if it must be given."""
    offers: tuple[Offer, ...]


@cache
def options_in(struct: type[Struct]) -> dict[str, Option]:
    options = {}
    for field in msgspec.structs.fields(struct):
        kind, offers = _without_marks(field.type)
        has_a_factory = field.default_factory is not msgspec.NODEFAULT
        default = field.default_factory() if has_a_factory else field.default
        options[field.name] = Option(field.name, kind, default, offers)
    return options


@cache
def offered(struct: type[Struct], offer: Offer) -> dict[str, Option]:
    return {name: option for name, option in options_in(struct).items() if offer in option.offers}


def also_takes(source: type[Struct], offer: Offer) -> Callable[[type[S]], type[S]]:
    """Give a struct a field for each option of `source` with that mark, unless it has one of that name.

    Such a field is None unless it is given. Read them with `given_in`.
    """

    def extend(struct: type[S]) -> type[S]:
        fields = [
            (name, Annotated[option.type | None, *option.offers], None)
            for name, option in offered(source, offer).items()
            if name not in struct.__struct_fields__
        ]
        extended = msgspec.defstruct(
            struct.__name__, fields, bases=(struct,), module=struct.__module__, kw_only=True
        )
        extended.__doc__ = struct.__doc__
        return cast("type[S]", extended)

    return extend


def given_in(holder: object, names: Iterable[str]) -> dict[str, Any]:
    """The values that a command, or the command line, gives for these options."""
    values = {name: getattr(holder, name, None) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def description_of(struct: type[Struct], name: str) -> str:
    """The docstring under a field, on one line. It is empty if there is none."""
    for owner in struct.__mro__:
        if issubclass(owner, Struct) and owner is not Struct:
            docstrings = _field_docstrings(owner.__module__)
            if text := docstrings.get((owner.__name__, name)):
                return " ".join(text.split())
    return ""


def _without_marks(hint: Any) -> tuple[Any, tuple[Offer, ...]]:
    if get_origin(hint) is not Annotated:
        return hint, ()
    kind, *notes = get_args(hint)
    bounds = [note for note in notes if not isinstance(note, Offer)]
    offers = tuple(note for note in notes if isinstance(note, Offer))
    return (Annotated[kind, *bounds] if bounds else kind), offers


@cache
def _field_docstrings(module: str) -> dict[tuple[str, str], str]:
    """By class and field. Python keeps them only in the source."""
    try:
        source = ast.parse(inspect.getsource(sys.modules[module]))
    except OSError:  # A frozen program has none. Its tools and flags work without their descriptions.
        return {}
    docstrings = {}
    for struct in (node for node in source.body if isinstance(node, ast.ClassDef)):
        for statements in pairwise(struct.body):
            match statements:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    docstrings[struct.name, name] = text
    return docstrings
