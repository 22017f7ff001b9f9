"""Keep a copy of every object of one kind, by a list and then a watch."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import aclosing
from http import HTTPStatus
from typing import Any, Generic, TypeVar

import msgspec

from coordinator.controller.api_server import CALL_S, ApiError, ApiServer
from coordinator.controller.decoding import decode
from coordinator.controller.objects import Object

T = TypeVar("T", bound=Object)

PAGE = 500
WATCH_S = 300
"""Each watch is renewed after this long, which also ends one that has silently stalled."""
RETRY_S = 1.0

log = logging.getLogger("coordinator.controller")


class _Page(msgspec.Struct):
    metadata: dict[str, Any]
    items: list[msgspec.Raw]


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class Informer(Generic[T]):
    def __init__(self, api: ApiServer, kind: type[T], label: str | None = None) -> None:
        """With `label`, it holds only the objects that have it."""
        self._api, self._kind, self._label = api, kind, label
        self._query = {"labelSelector": label} if label else {}
        self._version = 0
        self._namespaces: dict[str, dict[str, T]] = {}
        self.by_uid: dict[str, T] = {}
        self.has_listed, self.is_watching = asyncio.Event(), False
        self.on_change: Callable[[T], object] = lambda _: None
        """Is given each object that is new, has changed, or has gone."""

    def get(self, namespace: str, name: str) -> T | None:
        return self._namespaces.get(namespace, {}).get(name)

    def within(self, namespace: str) -> Collection[T]:
        return self._namespaces.get(namespace, {}).values()

    def note(self, found: T) -> None:
        """Take an object from an answer, unless the watch has already passed its version."""
        if found.version > self._version and (
            not self._label or self._label in found.metadata.labels
        ):
            self._put(found)

    async def refresh(self, namespace: str, name: str) -> T | None:
        """Read one object from the API server, and return it even if it lacks the label."""
        before = self.get(namespace, name)
        if found := await self._api.get(self._kind, namespace, name):
            self.note(found)
        if before and (found is None or found.metadata.uid != before.metadata.uid):
            self._remove(before)
        return found

    async def uids(self, namespace: str = "") -> set[str]:
        """Return what the API server has now, including what cannot be read."""
        pages = self._list(namespace)
        return {decode(each, Object).metadata.uid async for page in pages for each in page.items}

    async def run(self) -> None:
        said, must_list = "", True
        while True:
            try:
                if must_list:
                    await self._replace_all()
                must_list, said, self.is_watching = False, "", True
                await self._watch()
            except ApiError as error:
                must_list, self.is_watching = must_list or bool(error.status), False
                if error.status != HTTPStatus.GONE and str(error) != said:
                    log.warning("cannot follow %s: %s", self._kind.PLURAL, said := str(error))
                await asyncio.sleep(RETRY_S)

    async def _list(self, namespace: str) -> AsyncIterator[_Page]:
        more: dict[str, object] | None = {}
        while more is not None:
            query = {**self._query, "limit": PAGE, **more}
            answer = await self._api.call("GET", self._kind.path(namespace), query=query)
            yield (page := decode(answer, _Page))
            more = {"continue": token} if (token := page.metadata.get("continue")) else None

    async def _replace_all(self) -> None:
        listed: dict[str, T] = {}
        async for page in self._list(""):
            listed |= {e.metadata.uid: e for e in filter(None, map(self._read, page.items))}
        self._version = int(page.metadata["resourceVersion"])
        for old in list(self.by_uid.values()):
            new = listed.get(old.metadata.uid)
            if new is None or new.version != old.version:  # even if older: etcd may be restored
                self._remove(old)
        for each in listed.values():
            self._put(each)
        self.has_listed.set()

    async def _watch(self) -> None:
        since = {"resourceVersion": self._version, "allowWatchBookmarks": "true"}
        query = {**self._query, **since, "watch": "true", "timeoutSeconds": WATCH_S}
        async with aclosing(self._api.lines(self._kind.path(), query, WATCH_S + CALL_S)) as lines:
            async for line in lines:
                try:
                    event = decode(line, _Event)
                except msgspec.DecodeError:
                    raise ApiError(0, "a watch was cut in the middle of an event") from None
                if event.type == "ERROR":
                    failure = msgspec.json.decode(event.object)
                    raise ApiError(failure["code"], failure["message"])
                seen = decode(event.object, Object)
                self._version = seen.version
                found = self._read(event.object) if event.type in ("ADDED", "MODIFIED") else None
                if found is not None:
                    self._put(found)
                elif old := self.by_uid.get(seen.metadata.uid):
                    self._remove(old)

    def _read(self, data: msgspec.Raw) -> T | None:
        """One tenant's unreadable object must not stop the others'. It counts as missing."""
        try:
            return decode(data, self._kind)
        except msgspec.ValidationError as error:
            log.warning("ignored one of the %s: %r", self._kind.PLURAL, str(error)[:200])
            return None

    def _put(self, new: T) -> None:
        own = new.metadata
        if old := self.get(own.namespace, own.name):
            if old.version >= new.version:
                return
            if old.metadata.uid != own.uid:
                self._remove(old)
        self.by_uid[own.uid] = self._namespaces.setdefault(own.namespace, {})[own.name] = new
        self.on_change(new)

    def _remove(self, old: T) -> None:
        own = old.metadata
        if self.by_uid.pop(own.uid, None) is not None:
            del self._namespaces[own.namespace][own.name]
            if not self._namespaces[own.namespace]:
                del self._namespaces[own.namespace]
            self.on_change(old)
