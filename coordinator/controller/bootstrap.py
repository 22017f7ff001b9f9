"""Make a chart's keys, topics and first declaration, from inside the cluster.

Every step keeps what it finds, so a run that was interrupted is finished by the next. The keys are
stored before anything uses them.
"""

import base64
import json
import tempfile
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from coordinator.config import KEY_NAMES, Config, KeyFiles, read_config
from coordinator.controller.api_server import ApiServer, ignoring
from coordinator.controller.informer import log
from coordinator.files import write_durably
from coordinator.ops.provision.cells import ProvisionSpec, prepare_servers
from coordinator.protocol.keys import SigningKey
from coordinator.protocol.values import Id, Model, Name
from coordinator.proxy.credentials import roots
from coordinator.sdk.operator import Operator

FIRST_POOL = "unused"
"""A log's first record needs a pool, whose placement could never be changed."""

Files = dict[str, bytes]


class Plan(Model):
    """What the chart asks for."""

    version: Literal["1"]
    namespace: str
    admin: str
    """The Secret for the root key and the operator's."""
    public: str
    """The ConfigMap for the public keys. Every pod waits for it."""
    secrets: dict[str, str]
    """The Secret for each of worker, api, credentials, controller and pool-NAME."""
    replication: int
    authority: Id
    authority_terms: dict[str, Any]
    pools: dict[Name, dict[str, Any]] = Field(default_factory=dict)


async def bootstrap(api: ApiServer, plan: Plan, file: Path, timeout: float) -> None:
    store = _Store(api, plan.namespace)
    if await store.read("configmaps", plan.public) and not await store.read("secrets", plan.admin):
        log.warning("Secret %s has been removed, so use `coordinator apply` yourself", plan.admin)
        return
    admin = await store.secret(plan.admin, lambda: {f"{n}.pem": _new_key() for n in KEY_NAMES})
    made: dict[str, Callable[[], Files]] = {
        "worker": lambda: {"key.pem": admin["cell.pem"]},
        "api": lambda: {"key.pem": admin["api.pem"]},
        "credentials": lambda: {"key.pem": _new_key(), roots.ROOTS: _new_roots()},
    }
    public = {}
    for part, name in plan.secrets.items():
        files = await store.secret(name, made.get(part, lambda: {"key.pem": _new_key()}))
        public[part] = _public(files["key.pem"])
    with tempfile.TemporaryDirectory() as folder:
        config = _with_keys(file, Path(folder), admin)
        kafka, redis = config.kafka.bootstrap, config.redis.url.get_secret_value()
        spec = ProvisionSpec(kafka, redis, pool=FIRST_POOL, replication=plan.replication)
        await prepare_servers(config, spec)
        shown = {"root_key": config.root_key, "snapshot_keys": _public(admin["cell.pem"])}
        await store.create(
            "configmaps", plan.public, shown | {"credentials": public["credentials"]}
        )
        (declared := Path(folder, "cell.yaml")).write_text(json.dumps(_declaration(plan, public)))
        async with Operator.connect(config, timeout=timeout, actor="the chart") as operator:
            changes = await operator.apply(declared)
    log.info("made %d changes to the cell", sum(each.action != "keep" for each in changes))


def _declaration(plan: Plan, public: dict[str, str]) -> dict[str, Any]:
    pools = {}
    for name, terms in plan.pools.items():
        broker = {"broker": plan.authority} if terms["placement"] == "broker" else {}
        pools[name] = broker | terms | {"enrolment_keys": [public[f"pool-{name}"]]}
    authority = plan.authority_terms | {"keys": [public["controller"]]}
    return {"version": 1, "authorities": {plan.authority: authority}, "pools": pools}


def _with_keys(file: Path, folder: Path, admin: Files) -> Config:
    for name in KEY_NAMES:
        write_durably(folder / name, admin[f"{name}.pem"])
    config = read_config(file, {"COORDINATOR_ROOT_KEY": _public(admin["root.pem"])})
    return config.model_copy(update={"keys": KeyFiles(**{n: folder / n for n in KEY_NAMES})})


def _new_key() -> bytes:
    return SigningKey.generate().to_pem()


def _public(pem: bytes) -> str:
    return str(SigningKey.from_pem(pem).public)


def _new_roots() -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        roots.create(Path(folder))
        return Path(folder, roots.ROOTS).read_bytes()


class _Store:
    def __init__(self, api: ApiServer, namespace: str) -> None:
        self._api, self._path = api, f"/api/v1/namespaces/{namespace}"

    async def read(self, plural: str, name: str) -> dict[str, str] | None:
        with ignoring(HTTPStatus.NOT_FOUND):
            found = json.loads(await self._api.call("GET", f"{self._path}/{plural}/{name}"))
            return dict(found.get("data", {}))
        return None

    async def create(self, plural: str, name: str, data: dict[str, str]) -> None:
        with ignoring(HTTPStatus.CONFLICT):
            body = {"metadata": {"name": name}, "data": data}
            await self._api.call("POST", f"{self._path}/{plural}", body)

    async def secret(self, name: str, make: Callable[[], Files]) -> Files:
        """Return what the Secret holds, which is what `make` gives unless it existed."""
        while (stored := await self.read("secrets", name)) is None:
            encoded = {file: base64.b64encode(data).decode() for file, data in make().items()}
            await self.create("secrets", name, encoded)
        return {file: base64.b64decode(text) for file, text in stored.items()}
