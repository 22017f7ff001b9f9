"""What the proxy's YAML files have in common."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from coordinator.documents import Document
from coordinator.files import read_text
from coordinator.proxy.policy.hosts import Destination, host_pattern

S = TypeVar("S", bound=BaseModel)

MAX_FILE_BYTES = 4 * 1024 * 1024

Version = Annotated[int, Field(ge=1, le=1)]
Port = Annotated[int, Field(ge=1, le=65_535)]
HostPattern = Annotated[str, AfterValidator(host_pattern)]
Address = Annotated[str, AfterValidator(lambda text: str(Destination.parse(text)))]
Pattern = Annotated[str, Field(max_length=1024)]


class Shape(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _a_blank_field_is_unset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {k: v for k, v in given.items() if v is not None or k not in cls.model_fields}


def read_file(path: Path, shape: type[S], what: str) -> S:
    return Document(str(path), read_text(path, MAX_FILE_BYTES, what), keep_blanks=True).read(shape)
