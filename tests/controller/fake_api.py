"""An API server in memory, whose watches lag and expire, and whose calls fail at random."""

import asyncio
import json
from copy import deepcopy
from itertools import count
from uuid import uuid4

import msgspec

from coordinator.controller.api_server import ApiError, ApiServer


class Objects:
    def __init__(self):
        self.stored, self.events, self._versions = {}, [], count(1)
        self.version = next(self._versions)

    def get(self, plural, namespace, name):
        return self.stored.get((plural, namespace, name))

    def put(self, plural, new):
        new = deepcopy(new)
        own = new["metadata"]
        old = self.get(plural, own.get("namespace", ""), own["name"])
        own["uid"] = old["metadata"]["uid"] if old else str(uuid4())
        has_changed = old is None or old.get("spec") != new.get("spec")
        own["generation"] = (old["metadata"]["generation"] if old else 0) + has_changed
        is_finished = (
            plural == "sandboxes" and "deletionTimestamp" in own and not own.get("finalizers")
        )
        return self._note("DELETED" if is_finished else "MODIFIED", plural, new)

    def patch(self, plural, old, changes):
        return self.put(plural, _merged(old, changes))

    def remove(self, plural, old):
        self._note("DELETED", plural, deepcopy(old))

    def _note(self, kind, plural, new):
        own, self.version = new["metadata"], next(self._versions)
        own["resourceVersion"] = str(self.version)
        self.stored[place := (plural, own.get("namespace", ""), own["name"])] = new
        if kind == "DELETED":
            del self.stored[place]
        self.events.append((self.version, plural, json.dumps({"type": kind, "object": new})))
        return new


def _merged(old, changes):
    if not isinstance(changes, dict):
        return changes
    both = (old or {}) | {key: _merged((old or {}).get(key), new) for key, new in changes.items()}
    return {key: value for key, value in both.items() if value is not None}


class FakeApi(ApiServer):
    def __init__(self, objects, random):
        self.objects, self.random, self.is_faulty, self.calls = objects, random, True, 0

    def with_its_own_queue(self):
        return self

    async def call(self, method, path, body=None, query=None):
        self.calls += 1
        await self._delay_or_fail()
        answer = json.dumps(self._answer(method, path, msgspec.to_builtins(body)))
        await self._delay_or_fail()
        return answer.encode()

    async def lines(self, path, query, seconds):
        plural, at = path.rpartition("/")[2], query["resourceVersion"] - 1
        while True:
            if self.is_faulty and self.random.random() < 0.03:
                await asyncio.sleep(self.random.uniform(0, 1.5))
                if self.random.random() < 0.2:
                    yield json.dumps({"type": "ERROR", "object": {"code": 410, "message": "old"}})
            fresh, at = self.objects.events[at:], len(self.objects.events)
            for _, about, line in fresh:
                if about == plural:
                    yield line
            await asyncio.sleep(0.02)

    async def _delay_or_fail(self):
        await asyncio.sleep(self.random.uniform(0, 0.01))
        if self.is_faulty and self.random.random() < 0.02:
            raise ApiError(0, "the API server does not answer")

    def _answer(self, method, path, body):
        words = path.removesuffix("/status").split("/")[3 if path.startswith("/api/") else 4 :]
        namespace, (plural, *named) = (words[1], words[2:]) if len(words) > 2 else ("", words)
        objects = self.objects
        if method == "GET" and not named:
            found = [
                v for (p, n, _), v in objects.stored.items() if p == plural and namespace in ("", n)
            ]
            return {"metadata": {"resourceVersion": str(objects.version)}, "items": found}
        if plural == "events":
            return {}
        old = objects.get(plural, namespace, named[0] if named else body["metadata"]["name"])
        if old is None and method != "POST":
            raise ApiError(404, "not found")
        if method == "GET":
            return old
        if old and body["metadata"].get("resourceVersion") != old["metadata"]["resourceVersion"]:
            raise ApiError(409, "it has changed")
        return objects.patch(plural, old, body) if method == "PATCH" else objects.put(plural, body)
