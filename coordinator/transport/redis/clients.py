"""Build the clients for Redis and its Sentinels, and explain their failures."""

import re
from typing import Any
from urllib.parse import urlsplit

from redis.asyncio import (
    Connection,
    ConnectionPool,
    Redis,
    Sentinel,
    SSLConnection,
    UnixDomainSocketConnection,
)
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import (
    MasterNotFoundError,
    SentinelManagedConnection,
    SentinelManagedSSLConnection,
)
from redis.backoff import NoBackoff
from redis.exceptions import AuthenticationError, NoPermissionError, RedisError
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.maint_notifications import MaintNotificationsConfig

from coordinator.config import RedisSettings
from coordinator.errors import Unavailable
from coordinator.protocol.codec import printable
from coordinator.transport.redis.primary import PrimaryOnly
from coordinator.transport.security import client_context, password

_QUIET = {
    "driver_info": None,
    "maint_notifications_config": MaintNotificationsConfig(enabled=False),
}
"""By default redis-py sends commands on connecting that a narrow ACL refuses and logs."""

FAILURES = (RedisError, OSError, ValueError, TypeError, LookupError, AttributeError)
"""What a call may raise. redis-py raises the last four for an answer of the wrong shape."""


class _Plain(PrimaryOnly, Connection):
    pass


class _Unix(PrimaryOnly, UnixDomainSocketConnection):
    pass


class _Managed(PrimaryOnly, SentinelManagedConnection):
    pass


def clients(settings: RedisSettings) -> tuple[Any, Any]:
    """Return the client for the primary, and the one for its Sentinels or None."""
    url = settings.url.get_secret_value()
    # One retry, for a connection that died while idle. Every command here is safe to repeat.
    options: dict[str, Any] = {**parse_url(url), **_QUIET, "retry": Retry(NoBackoff(), 1)}
    options["socket_timeout"] = None  # callers' deadlines cover it, without a task for each command
    if secret := password(settings.password_file, "redis.password_file"):
        options.update(username=settings.username, password=secret)
    direct, managed = _connection_classes(settings)
    if settings.sentinels is None:
        options["connection_class"] = _Unix if urlsplit(url).scheme == "unix" else direct
        return Redis.from_pool(ConnectionPool(**options)), None

    sentinel: Any = Sentinel([])
    asking: dict[str, Any] = {
        **_QUIET,
        "connection_class": direct,
        "username": settings.sentinel_username,
        "password": password(settings.sentinel_password_file, "redis.sentinel_password_file"),
        "retry": Retry(NoBackoff(), 1, (RedisConnectionError,)),
        # A Sentinel that hangs must leave time to ask the others.
        **dict.fromkeys(("socket_timeout", "socket_connect_timeout"), settings.timeout_ms / 4000),
    }
    for host, _, port in (address.rpartition(":") for address in settings.sentinels.split(",")):
        pool = ConnectionPool(host=host.strip("[]"), port=int(port), **asking)
        sentinel.sentinels.append(Redis.from_pool(pool))
    options.pop("host", None), options.pop("port", None)
    # `hostname` would lower its case
    service = urlsplit(url).netloc.rpartition("@")[2].partition(":")[0]
    return sentinel.master_for(service, **options | {"connection_class": managed}), sentinel


def _connection_classes(settings: RedisSettings) -> tuple[type, type]:
    if not settings.tls:
        return _Plain, _Managed
    context = client_context(settings, "redis")

    class Secured(SSLConnection):
        """redis-py takes no context, and its own would trust the system's roots as well."""

        def __init__(self, **options: Any) -> None:
            super().__init__(**options)
            self.ssl_context.context = context

    class Direct(PrimaryOnly, Secured):
        pass

    class Managed(PrimaryOnly, SentinelManagedSSLConnection, Secured):
        pass

    return Direct, Managed


def unavailable(error: BaseException, settings: RedisSettings) -> Unavailable:
    url = urlsplit(settings.url.get_secret_value())
    address = url.netloc.rpartition("@")[2] or url.path  # without the password
    cause = why_not(error, settings)
    if isinstance(error, NoPermissionError):
        return Unavailable("redis", f"Redis at {address} refused ({cause}); see `coordinator acl`")
    if isinstance(error, AuthenticationError):
        return Unavailable("redis", f"Redis at {address} refused the login ({cause})")
    return Unavailable("redis", f"Redis at {address} is unavailable ({cause})")


def why_not(error: BaseException, settings: RedisSettings) -> str:
    text = str(error)
    # its own message lists each client with its settings
    if isinstance(error, MasterNotFoundError):
        last = re.findall(r" - \w+\S*(?:: (.*?))?(?=, <|$)", text)
        return f"no Sentinel names its primary{f': {_short(last[-1])}' if last else ''}"
    if settings.tls and re.search("reset by peer|closed by server|Broken pipe", text):
        # TLS 1.3 refuses a client after the handshake, and the reset can overtake the reason.
        return "it closed the connection; see redis.cert_file if it wants a certificate"
    return _short(text)


def _short(text: str) -> str:
    if found := re.search(r"certificate verify failed: ([^(]+)", text):
        return f"its certificate is not trusted: {found[1].strip()}; see redis.ca_file"
    if found := re.search(r"\[SSL: (\w+)", text):
        return f"TLS failed: {found[1]}; see redis.url and redis.cert_file"
    if text.startswith("Error ") and " connecting to " in text:
        return "cannot connect"
    return printable(text) or "no answer in time"
