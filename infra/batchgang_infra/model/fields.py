"""The building blocks of the config's schema."""

import re
from typing import Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict

from batchgang_runtime.model.options import duration


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, str_strip_whitespace=True)


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


# For values in which case means nothing: `P5.48xlarge` is `p5.48xlarge`.
Word = BeforeValidator(_lower)


def shaped(pattern: str, expected: str) -> AfterValidator:
    """Values end up in templates, policies and shell commands, so only plain ones pass."""

    def check(value: str) -> str:
        if not re.fullmatch(pattern, value, re.ASCII):
            raise ValueError(f"{value!r} is not {expected}")
        return value

    return AfterValidator(check)


def _seconds(value: Any) -> Any:
    try:
        return duration(0)(str(value))
    except ValueError as expected:
        raise ValueError(f"{value!r} is not {expected}") from None


# A time as every option takes it: 90, "10m" or "2h".
Time = BeforeValidator(_seconds)


def aws_id(prefix: str) -> AfterValidator:
    return shaped(rf"{prefix}-[0-9a-f]{{8,40}}", f"an id like {prefix}-0123456789abcdef0")
