"""The field types and the base model that the proxy's YAML files share."""

from itertools import islice
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    FailFast,
    Field,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from coordinator.documents import Document
from coordinator.files import read_text
from coordinator.proxy.policy.hosts import Destination, as_ip, host_pattern
from coordinator.proxy.policy.targets import split_url

S = TypeVar("S", bound=BaseModel)
K = TypeVar("K")
V = TypeVar("V")

MAX_FILE_BYTES = 4 * 1024 * 1024
MAX_KEYS_CHECKED = 64
MAX_INTERNATIONAL_HOSTS = 128


def count_international(host: str, info: ValidationInfo) -> str:
    """Limit the hosts of one file that need IDNA encoding, which takes milliseconds for each."""
    if not host.isascii() and info.context is not None:
        info.context["international hosts"] += 1
        if info.context["international hosts"] > MAX_INTERNATIONAL_HOSTS:
            raise ValueError(f"over {MAX_INTERNATIONAL_HOSTS} hosts are not ASCII; use xn-- names")
    return host


def _check_service_url(url: str) -> str:
    scheme, (host, _), _ = split_url(url)
    if scheme != "https" and not ((address := as_ip(host)) and address.is_loopback):
        raise ValueError("must be https, unless it is on loopback")
    return url


def _stop_at_first_error(entries: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    if not isinstance(entries, dict):
        return validate(entries)
    return dict(validate({key: value}).popitem() for key, value in entries.items())


# Both stop at the first bad item, because pydantic spends time and memory on each error it lists.
Items = Annotated[tuple[V, ...], FailFast()]
Entries = Annotated[dict[K, V], WrapValidator(_stop_at_first_error)]

Version = Annotated[int, Field(ge=1, le=1)]
Port = Annotated[int, Field(ge=1, le=65_535)]
Pattern = Annotated[str, Field(max_length=1024)]
HostPattern = Annotated[Pattern, AfterValidator(count_international), AfterValidator(host_pattern)]
ServiceUrl = Annotated[Pattern, AfterValidator(_check_service_url)]
Address = Annotated[str, AfterValidator(lambda text: str(Destination.parse(text)))]


class FileModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_blank_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = cls.__pydantic_fields__
        kept = ((k, v) for k, v in given.items() if v is not None or k not in known)
        # No model has this many fields, so a mapping that is cut short is still refused.
        return dict(islice(kept, MAX_KEYS_CHECKED))


def read_file(path: Path, model: type[S], what: str, *, most_values: int, most_chars: int) -> S:
    text = read_text(path, MAX_FILE_BYTES, what)
    limits = {"most_values": most_values, "most_chars": most_chars}
    return Document(str(path), text, keep_blanks=True, **limits).read(model)
