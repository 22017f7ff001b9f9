from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Events(_message.Message):
    __slots__ = ("events",)
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    events: _containers.RepeatedCompositeFieldContainer[Event]
    def __init__(self, events: _Optional[_Iterable[_Union[Event, _Mapping]]] = ...) -> None: ...

class Requests(_message.Message):
    __slots__ = ("requests",)
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[Request]
    def __init__(self, requests: _Optional[_Iterable[_Union[Request, _Mapping]]] = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("session", "deadline", "started", "proof", "activated", "outdated", "revised", "move", "ended")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    ACTIVATED_FIELD_NUMBER: _ClassVar[int]
    OUTDATED_FIELD_NUMBER: _ClassVar[int]
    REVISED_FIELD_NUMBER: _ClassVar[int]
    MOVE_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    session: int
    deadline: Deadline
    started: Started
    proof: Proof
    activated: Activated
    outdated: Outdated
    revised: Revised
    move: Move
    ended: Ended
    def __init__(self, session: _Optional[int] = ..., deadline: _Optional[_Union[Deadline, _Mapping]] = ..., started: _Optional[_Union[Started, _Mapping]] = ..., proof: _Optional[_Union[Proof, _Mapping]] = ..., activated: _Optional[_Union[Activated, _Mapping]] = ..., outdated: _Optional[_Union[Outdated, _Mapping]] = ..., revised: _Optional[_Union[Revised, _Mapping]] = ..., move: _Optional[_Union[Move, _Mapping]] = ..., ended: _Optional[_Union[Ended, _Mapping]] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("session", "alive", "prove", "activate", "acknowledge", "busy", "explain", "release", "stopped", "load", "drain")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    ALIVE_FIELD_NUMBER: _ClassVar[int]
    PROVE_FIELD_NUMBER: _ClassVar[int]
    ACTIVATE_FIELD_NUMBER: _ClassVar[int]
    ACKNOWLEDGE_FIELD_NUMBER: _ClassVar[int]
    BUSY_FIELD_NUMBER: _ClassVar[int]
    EXPLAIN_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    STOPPED_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    DRAIN_FIELD_NUMBER: _ClassVar[int]
    session: int
    alive: Alive
    prove: Prove
    activate: Activate
    acknowledge: Acknowledge
    busy: Busy
    explain: Explain
    release: Release
    stopped: Stopped
    load: Load
    drain: Drain
    def __init__(self, session: _Optional[int] = ..., alive: _Optional[_Union[Alive, _Mapping]] = ..., prove: _Optional[_Union[Prove, _Mapping]] = ..., activate: _Optional[_Union[Activate, _Mapping]] = ..., acknowledge: _Optional[_Union[Acknowledge, _Mapping]] = ..., busy: _Optional[_Union[Busy, _Mapping]] = ..., explain: _Optional[_Union[Explain, _Mapping]] = ..., release: _Optional[_Union[Release, _Mapping]] = ..., stopped: _Optional[_Union[Stopped, _Mapping]] = ..., load: _Optional[_Union[Load, _Mapping]] = ..., drain: _Optional[_Union[Drain, _Mapping]] = ...) -> None: ...

class Deadline(_message.Message):
    __slots__ = ("boot_time_ns",)
    BOOT_TIME_NS_FIELD_NUMBER: _ClassVar[int]
    boot_time_ns: int
    def __init__(self, boot_time_ns: _Optional[int] = ...) -> None: ...

class Alive(_message.Message):
    __slots__ = ("boot_time_ns",)
    BOOT_TIME_NS_FIELD_NUMBER: _ClassVar[int]
    boot_time_ns: int
    def __init__(self, boot_time_ns: _Optional[int] = ...) -> None: ...

class Started(_message.Message):
    __slots__ = ("workspace", "sandbox", "generation", "epoch", "authority", "namespace_uid", "protocol", "pins", "runtime_address", "runtime_key", "grant", "terms")
    class PinsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    WORKSPACE_FIELD_NUMBER: _ClassVar[int]
    SANDBOX_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    AUTHORITY_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_UID_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    PINS_FIELD_NUMBER: _ClassVar[int]
    RUNTIME_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    RUNTIME_KEY_FIELD_NUMBER: _ClassVar[int]
    GRANT_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    workspace: str
    sandbox: str
    generation: str
    epoch: int
    authority: str
    namespace_uid: str
    protocol: int
    pins: _containers.ScalarMap[str, str]
    runtime_address: str
    runtime_key: str
    grant: str
    terms: Terms
    def __init__(self, workspace: _Optional[str] = ..., sandbox: _Optional[str] = ..., generation: _Optional[str] = ..., epoch: _Optional[int] = ..., authority: _Optional[str] = ..., namespace_uid: _Optional[str] = ..., protocol: _Optional[int] = ..., pins: _Optional[_Mapping[str, str]] = ..., runtime_address: _Optional[str] = ..., runtime_key: _Optional[str] = ..., grant: _Optional[str] = ..., terms: _Optional[_Union[Terms, _Mapping]] = ...) -> None: ...

class Terms(_message.Message):
    __slots__ = ("revision", "policy", "policy_revision", "policy_hash", "provider_revision", "config_revision", "auth_epoch", "labels")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    REVISION_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    POLICY_REVISION_FIELD_NUMBER: _ClassVar[int]
    POLICY_HASH_FIELD_NUMBER: _ClassVar[int]
    PROVIDER_REVISION_FIELD_NUMBER: _ClassVar[int]
    CONFIG_REVISION_FIELD_NUMBER: _ClassVar[int]
    AUTH_EPOCH_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    revision: int
    policy: bytes
    policy_revision: int
    policy_hash: str
    provider_revision: int
    config_revision: int
    auth_epoch: int
    labels: _containers.ScalarMap[str, str]
    def __init__(self, revision: _Optional[int] = ..., policy: _Optional[bytes] = ..., policy_revision: _Optional[int] = ..., policy_hash: _Optional[str] = ..., provider_revision: _Optional[int] = ..., config_revision: _Optional[int] = ..., auth_epoch: _Optional[int] = ..., labels: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Prove(_message.Message):
    __slots__ = ("challenge",)
    CHALLENGE_FIELD_NUMBER: _ClassVar[int]
    challenge: str
    def __init__(self, challenge: _Optional[str] = ...) -> None: ...

class Proof(_message.Message):
    __slots__ = ("challenge", "proof", "grant")
    CHALLENGE_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    GRANT_FIELD_NUMBER: _ClassVar[int]
    challenge: str
    proof: str
    grant: str
    def __init__(self, challenge: _Optional[str] = ..., proof: _Optional[str] = ..., grant: _Optional[str] = ...) -> None: ...

class Activate(_message.Message):
    __slots__ = ("receipt",)
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    receipt: str
    def __init__(self, receipt: _Optional[str] = ...) -> None: ...

class Activated(_message.Message):
    __slots__ = ("activation",)
    ACTIVATION_FIELD_NUMBER: _ClassVar[int]
    activation: str
    def __init__(self, activation: _Optional[str] = ...) -> None: ...

class Outdated(_message.Message):
    __slots__ = ("revision",)
    REVISION_FIELD_NUMBER: _ClassVar[int]
    revision: int
    def __init__(self, revision: _Optional[int] = ...) -> None: ...

class Revised(_message.Message):
    __slots__ = ("terms",)
    TERMS_FIELD_NUMBER: _ClassVar[int]
    terms: Terms
    def __init__(self, terms: _Optional[_Union[Terms, _Mapping]] = ...) -> None: ...

class Acknowledge(_message.Message):
    __slots__ = ("revision",)
    REVISION_FIELD_NUMBER: _ClassVar[int]
    revision: int
    def __init__(self, revision: _Optional[int] = ...) -> None: ...

class Busy(_message.Message):
    __slots__ = ("busy",)
    BUSY_FIELD_NUMBER: _ClassVar[int]
    busy: bool
    def __init__(self, busy: _Optional[bool] = ...) -> None: ...

class Move(_message.Message):
    __slots__ = ("state",)
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        NONE: _ClassVar[Move.State]
        PLANNED: _ClassVar[Move.State]
        IMMINENT: _ClassVar[Move.State]
    NONE: Move.State
    PLANNED: Move.State
    IMMINENT: Move.State
    STATE_FIELD_NUMBER: _ClassVar[int]
    state: Move.State
    def __init__(self, state: _Optional[_Union[Move.State, str]] = ...) -> None: ...

class Explain(_message.Message):
    __slots__ = ("message",)
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    message: str
    def __init__(self, message: _Optional[str] = ...) -> None: ...

class Release(_message.Message):
    __slots__ = ("reason", "message", "revision")
    class Reason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        FAILED: _ClassVar[Release.Reason]
        QUIET: _ClassVar[Release.Reason]
        POLICY_REJECTED: _ClassVar[Release.Reason]
        RUNTIME_GONE: _ClassVar[Release.Reason]
    FAILED: Release.Reason
    QUIET: Release.Reason
    POLICY_REJECTED: Release.Reason
    RUNTIME_GONE: Release.Reason
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    reason: Release.Reason
    message: str
    revision: int
    def __init__(self, reason: _Optional[_Union[Release.Reason, str]] = ..., message: _Optional[str] = ..., revision: _Optional[int] = ...) -> None: ...

class Ended(_message.Message):
    __slots__ = ("cause", "message")
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    cause: str
    message: str
    def __init__(self, cause: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class Stopped(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Load(_message.Message):
    __slots__ = ("load",)
    LOAD_FIELD_NUMBER: _ClassVar[int]
    load: float
    def __init__(self, load: _Optional[float] = ...) -> None: ...

class Drain(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
