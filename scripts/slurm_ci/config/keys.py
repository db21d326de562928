"""The config's keys as a user types them, read off the models, for the schema and the reference.

pydantic's own schema describes parsed values. Typed ones differ: `15m` for seconds, one item for
a list, `${NAME}` for anything in a job, and null to remove what `defaults` set.
"""

from dataclasses import dataclass, replace
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator
from pydantic.fields import FieldInfo

from slurm_ci.config.base import Duration, Size
from slurm_ci.config.coverage import Percentage
from slurm_ci.config.golden import Fraction
from slurm_ci.config.job import Job
from slurm_ci.config.load import Settings

_UNITS = {"duration": Duration, "size": Size, "percentage": Percentage, "fraction": Fraction}
_SCALARS = {str: "text", int: "integer", float: "number", bool: "boolean"}


@dataclass(frozen=True)
class Shape:
    kind: str
    """A scalar's or unit's name, `choice`, `list`, `map` or `section`."""
    choices: tuple[str, ...] = ()
    inner: "Shape | None" = None
    keys: tuple["Key", ...] = ()
    title: str = ""
    short: bool = False
    """A list may be written as its one item, a map as its keys, and a section as a boolean."""


@dataclass(frozen=True)
class Key:
    name: str
    shape: Shape
    description: str
    required: bool = False
    default: Any = None


def config() -> Shape:
    own = _section(Job).keys
    condition = Shape("map", inner=Shape("list", inner=Shape("text"), short=True))
    when = Key("when", condition, "The matrix values of the cells to change.", required=True)
    matrix = Key(
        "matrix",
        Shape("matrix"),
        "Variables with their values; the job runs once for each combination. "
        "`exclude` and `include` work as in GitHub's.",
    )
    overrides = Key(
        "overrides",
        Shape("list", inner=Shape("section", keys=(when, *own), title="Override")),
        "Other values for some cells: each entry has `when` and any job key but these two.",
    )
    job = Shape("section", keys=(*own, matrix, overrides), title="Job")
    # The loader keeps these as written, until it knows each cell's values.
    raw = {"defaults": job, "jobs": Shape("map", inner=job)}
    keys = sorted(_section(Settings).keys, key=lambda key: key.name not in ("cluster", "jobs"))
    return Shape(
        "section",
        keys=tuple(Key(k.name, raw[k.name], k.description) if k.name in raw else k for k in keys),
        title="Config",
    )


def _section(model: type[BaseModel]) -> Shape:
    model.model_rebuild()
    keys = tuple(_key(name, field) for name, field in model.model_fields.items())
    return Shape("section", keys=keys, title=model.__name__)


def _key(name: str, field: FieldInfo) -> Key:
    default = None if field.is_required() or field.default_factory else field.default
    shape = _shape(field.annotation, tuple(field.metadata))
    return Key(field.alias or name, shape, field.description or "", field.is_required(), default)


def _shape(annotation: Any, marks: tuple[Any, ...] = ()) -> Shape:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _shape(arguments[0], (*marks, *arguments[1:]))
    if origin in (Union, UnionType):
        (inner,) = (argument for argument in arguments if argument is not NoneType)
        return _shape(inner, marks)
    short = any(isinstance(mark, BeforeValidator) for mark in marks)
    if origin is tuple:
        return Shape("list", inner=_shape(arguments[0]), short=short)
    if origin is dict:
        return Shape("map", inner=_shape(arguments[1]), short=short)
    if origin is Literal:
        return Shape("choice", arguments)
    if annotation is Any:
        return Shape("text")
    if issubclass(annotation, Enum):
        return Shape("choice", tuple(member.value for member in annotation))
    if issubclass(annotation, BaseModel):
        return replace(_section(annotation), short=short)
    unit = next((name for name, alias in _UNITS.items() if get_args(alias)[-1] in marks), None)
    return Shape(unit or _SCALARS[annotation])
