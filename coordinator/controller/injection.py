"""Put a runtime into a pod that is about to be created."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coordinator.controller import names
from coordinator.errors import InvalidInput
from coordinator.protocol.values import SandboxKey
from coordinator.proxy.runtime.variables import agent_variables

Json = dict[str, Any]

PREFIX = "coordinator-"
"""Of every volume and container that is added."""
FOLDER = "/.coordinator"
PROXY = "127.0.0.1:3128"
BUNDLE = Path(f"{FOLDER}-roots/bundle.pem")
TOKEN_LIFE_S = 600
SIDECAR_USER = 65532
_PROBES = ("livenessProbe", "readinessProbe", "startupProbe")


@dataclass(frozen=True)
class Spiffe:
    audience: str
    driver: str
    socket: str


@dataclass(frozen=True)
class RuntimeSettings:
    image: str
    bundle_image: str
    cell: str
    roots: Sequence[str]
    spiffe: Spiffe | None = None


def inject(
    pod: Json, mode: str, key: SandboxKey, controllers: Sequence[str], settings: RuntimeSettings
) -> None:
    """Change the pod, or raise `InvalidInput` if it could not be governed."""
    spec, metadata = pod["spec"], pod["metadata"]
    if mode not in ("run", "sidecar"):
        raise InvalidInput(f"the label {names.RUNTIME} must be `run` or `sidecar`")
    if problem := next(_ways_round(spec), None):
        raise InvalidInput(f"a governed pod cannot have {problem}")
    annotations, volumes = metadata.get("annotations", {}), _volumes(settings)
    options = _options(key, controllers, settings, annotations.get(names.EXPOSE, ""))
    if mode == "run":
        volumes["runtime"] = {"image": {"reference": settings.bundle_image}}
        agent = _agent(spec["containers"], annotations.get(names.CONTAINER))
        is_unconfined = len(_containers(spec)) > 1 or _runs_commands_beside_it(agent)
        agent["command"] = [
            f"{FOLDER}-runtime/bin/coordinator",
            "run",
            *options,
            "--",
            *agent["command"],
        ]
        _equip(agent, volumes)
    else:
        is_unconfined, variables = True, agent_variables(PROXY, BUNDLE)
        for each in _containers(spec):
            kept = [one for one in each.get("env", ()) if one["name"] not in variables]
            each["env"] = [*kept, *({"name": k, "value": v} for k, v in variables.items())]
            each.setdefault("volumeMounts", []).append(_mount("roots", is_read_only=True))
        _equip(sidecar := _sidecar(settings.image, options), volumes)
        spec["initContainers"] = [sidecar, *spec.get("initContainers", ())]
    spec.setdefault("volumes", []).extend({"name": PREFIX + k, **v} for k, v in volumes.items())
    own = {names.ROLE: "sandbox", names.WORKSPACE: key.workspace, names.SANDBOX: key.id}
    metadata.setdefault("labels", {}).update(
        own | ({names.UNCONFINED: "true"} if is_unconfined else {})
    )


def _containers(spec: Json) -> list[Json]:
    return [*spec.get("initContainers", ()), *spec["containers"]]


def _ways_round(spec: Json) -> Iterator[str]:
    yield from (
        name for name in ("hostNetwork", "hostPID", "shareProcessNamespace") if spec.get(name)
    )
    for each in _containers(spec):
        security = each.get("securityContext", {})
        if security.get("privileged"):
            yield "a privileged container"
        added = {
            one.upper().removeprefix("CAP_")
            for one in security.get("capabilities", {}).get("add", ())
        }
        yield from (
            f"the capability {one}" for one in sorted(added & {"ALL", "NET_ADMIN", "SYS_ADMIN"})
        )
        for mount in (*each.get("volumeMounts", ()), *each.get("volumeDevices", ())):
            if mount["name"].startswith(PREFIX) or mount.get("mountPath", "").startswith(FOLDER):
                yield f"a volume whose name starts with {PREFIX}, or that is mounted at {FOLDER}*"
    for volume in spec.get("volumes", ()):
        sources = volume.get("projected", {}).get("sources", ())
        if any(
            one.get("serviceAccountToken", {}).get("audience") == names.AUDIENCE for one in sources
        ):
            yield f"a token of its own for the audience {names.AUDIENCE}"


def _agent(containers: list[Json], name: str | None) -> Json:
    if (agent := next((each for each in containers if name in (None, each["name"])), None)) is None:
        raise InvalidInput(f"{names.CONTAINER}: the pod has no container of that name")
    if not agent.get("command"):
        raise InvalidInput(
            f"container {agent['name']} needs a `command`, since `coordinator run` replaces its "
            "image's entry point"
        )
    for probe in _PROBES:
        if {"httpGet", "tcpSocket", "grpc"} & agent.get(probe, {}).keys():
            raise InvalidInput(
                f"the {probe} of container {agent['name']} could never pass, since a confined "
                "agent listens only on loopback"
            )
    return agent


def _runs_commands_beside_it(agent: Json) -> bool:
    """The kubelet starts these outside the confinement."""
    hooks = [each for each in agent.get("lifecycle", {}).values() if isinstance(each, dict)]
    return any("exec" in each for each in (*(agent.get(name, {}) for name in _PROBES), *hooks))


def _volumes(settings: RuntimeSettings) -> dict[str, Json]:
    token = {"audience": names.AUDIENCE, "expirationSeconds": TOKEN_LIFE_S, "path": "token"}
    volumes: dict[str, Json] = {
        "state": {"emptyDir": {"sizeLimit": "4Mi"}},
        "roots": {"emptyDir": {"sizeLimit": "4Mi"}},
        "token": {"projected": {"sources": [{"serviceAccountToken": token}]}},
    }
    if settings.spiffe is not None:
        volumes["spiffe"] = {"csi": {"driver": settings.spiffe.driver, "readOnly": True}}
    return volumes


def _options(
    key: SandboxKey, controllers: Sequence[str], settings: RuntimeSettings, exposed: str
) -> list[str]:
    ports = exposed.replace(",", " ").split()
    if not all(re.fullmatch("[0-9]{1,5}", each) and 0 < int(each) < 65_536 for each in ports):
        raise InvalidInput(f"{names.EXPOSE}: must be ports, with commas between")
    options = [
        *(key.id, f"--workspace={key.workspace}", f"--cell={settings.cell}"),
        *(f"--root={each}" for each in settings.roots),
        *(f"--controller={each}" for each in controllers),
        *(f"--token={FOLDER}-token/token", f"--key={FOLDER}-state/key.pem"),
        *(f"--epoch-file={FOLDER}-state/epoch.json", f"--bundle={BUNDLE}"),
        *(f"--listen=[$(COORDINATOR_POD_IP)]:{names.RUNTIME_PORT}", f"--proxy={PROXY}"),
        *(f"--expose={each}" for each in ports),
    ]
    if (spiffe := settings.spiffe) is not None:
        options.append(f"--spiffe-socket={FOLDER}-spiffe/{spiffe.socket}")
        options.append(f"--spiffe-audience={spiffe.audience}")
    return options


def _mount(name: str, is_read_only: bool) -> Json:
    return {"name": PREFIX + name, "mountPath": f"{FOLDER}-{name}", "readOnly": is_read_only}


def _equip(container: Json, volumes: dict[str, Json]) -> None:
    address = {
        "name": "COORDINATOR_POD_IP",
        "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}},
    }
    container.setdefault("env", []).append(address)
    mounts = (_mount(name, "emptyDir" not in volume) for name, volume in volumes.items())
    container.setdefault("volumeMounts", []).extend(mounts)


def _sidecar(image: str, options: list[str]) -> Json:
    """Its probe holds the other containers back until an active owner has sent the CA bundle."""
    has_roots = {"exec": {"command": ["test", "-s", str(BUNDLE)]}}
    return {
        "name": f"{PREFIX}runtime",
        "image": image,
        "restartPolicy": "Always",
        "args": ["runtime", *options],
        "startupProbe": has_roots | {"periodSeconds": 1, "failureThreshold": 2**31 - 1},
        "resources": {
            "requests": {"cpu": "10m", "memory": "48Mi"},
            "limits": {"cpu": "1", "memory": "256Mi"},
        },
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": SIDECAR_USER,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
