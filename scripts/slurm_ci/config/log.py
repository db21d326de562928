"""The `checks.log` section."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from slurm_ci.config.base import OneOrMany, Regex, Section


class Log(Section):
    expect: Annotated[tuple[Regex, ...], OneOrMany] = Field(
        (), description="Regular expressions that must each match a line of the log."
    )
    forbid: Annotated[tuple[Regex, ...], OneOrMany] = Field(
        (), description="Regular expressions that must match no line of the log."
    )

    @model_validator(mode="after")
    def _checks_something(self) -> Self:
        if not (self.expect or self.forbid):
            raise ValueError("give `expect` or `forbid`")
        if "" in (*self.expect, *self.forbid):
            raise ValueError("an empty pattern matches every line; write the text to look for")
        return self
