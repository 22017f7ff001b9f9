"""Put a runtime into a pod that is about to be created."""

import re
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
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
    audience: str | None = None
    """With none, no runtime fetches an identity."""
    driver: str = "csi.spiffe.io"
    socket: str = "spire-agent.sock"


@dataclass(frozen=True)
class RuntimeSettings:
    image: str
    bundle_image: str
    cell: str
    roots: Sequence[str]
    spiffe: Spiffe = Spiffe()
    pull_policy: str = "IfNotPresent"
    pull_secrets: Sequence[str] = ()
    sidecar_resources: Json = field(default_factory=dict)


def inject(
    pod: Json, mode: str, key: SandboxKey, controllers: Sequence[str], settings: RuntimeSettings
) -> None:
    """Change the pod, or raise `InvalidInput` if it could not be governed."""
    spec, metadata = pod["spec"], pod["metadata"]
    if mode not in ("run", "sidecar"):
        raise InvalidInput(f"the label {names.RUNTIME} must be `run` or `sidecar`")
    _refuse_ways_round(spec, settings)
    for name, value in _labels(key).items():
        if metadata.setdefault("labels", {}).setdefault(name, value) != value:
            raise InvalidInput(f"only the controller sets the label {name}")
    annotations, volumes = metadata.get("annotations", {}), _volumes(settings)
    options = _options(key, controllers, settings, annotations.get(names.EXPOSE, ""))
    if mode == "run":
        volumes["runtime"] = {
            "image": {"reference": settings.bundle_image, "pullPolicy": settings.pull_policy}
        }
        agent = _agent(spec["containers"], annotations.get(names.CONTAINER))
        agent["command"] = [
            f"{FOLDER}-runtime/bin/coordinator",
            "run",
            *options,
            "--",
            *agent["command"],
        ]
        _equip(agent, volumes)
    else:
        variables = agent_variables(PROXY, BUNDLE)
        for each in _containers(spec):
            kept = [one for one in each.get("env", ()) if one["name"] not in variables]
            each["env"] = [*kept, *({"name": k, "value": v} for k, v in variables.items())]
            each.setdefault("volumeMounts", []).append(_mount("roots", is_read_only=True))
        _equip(sidecar := _sidecar(settings, options), volumes)
        spec["initContainers"] = [sidecar, *spec.get("initContainers", ())]
    spec.setdefault("volumes", []).extend({"name": PREFIX + k, **v} for k, v in volumes.items())
    for secret in ({"name": each} for each in settings.pull_secrets):
        if secret not in spec.setdefault("imagePullSecrets", []):
            spec["imagePullSecrets"].append(secret)


def check_injected(pod: Json, key: SandboxKey, settings: RuntimeSettings) -> None:
    """Judge a pod again once every other webhook has changed it too."""
    if not _labels(key).items() <= pod["metadata"]["labels"].items():
        raise InvalidInput(f"only the controller sets the labels {', '.join(_labels(key))}")
    spec = deepcopy(pod["spec"])
    allowed = own = {PREFIX + name for name in (*_volumes(settings), "runtime")}
    spec["volumes"] = [each for each in spec.get("volumes", ()) if each["name"] not in own]
    for each in _containers(spec):
        mounts = each.get("volumeMounts", ())
        each["volumeMounts"] = [one for one in mounts if one["name"] not in allowed]
        if any(one["name"] in own - {f"{PREFIX}roots"} for one in mounts):  # it is the runtime's
            allowed = {f"{PREFIX}roots"}
    _refuse_ways_round(spec, settings)


def _labels(key: SandboxKey) -> dict[str, str]:
    return {names.ROLE: "sandbox", names.WORKSPACE: key.workspace, names.SANDBOX: key.id}


def _containers(spec: Json) -> list[Json]:
    return [*spec.get("initContainers", ()), *spec["containers"]]


def _refuse_ways_round(spec: Json, settings: RuntimeSettings) -> None:
    if problem := next(_ways_round(spec, settings.spiffe.driver), None):
        raise InvalidInput(f"a governed pod cannot have {problem}")


def _ways_round(spec: Json, spiffe_driver: str) -> Iterator[str]:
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
        if "hostPath" in volume:
            yield "a hostPath volume"
        if volume.get("csi", {}).get("driver") == spiffe_driver:
            yield f"a volume of its own from {spiffe_driver}"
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


def _volumes(settings: RuntimeSettings) -> dict[str, Json]:
    token = {"audience": names.AUDIENCE, "expirationSeconds": TOKEN_LIFE_S, "path": "token"}
    volumes: dict[str, Json] = {
        "state": {"emptyDir": {"sizeLimit": "4Mi"}},
        "roots": {"emptyDir": {"sizeLimit": "4Mi"}},
        "token": {"projected": {"sources": [{"serviceAccountToken": token}]}},
    }
    if settings.spiffe.audience:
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
    if (spiffe := settings.spiffe).audience:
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


def _sidecar(settings: RuntimeSettings, options: list[str]) -> Json:
    """Its probe holds the other containers back until an active owner has sent the CA bundle."""
    has_roots = {"exec": {"command": ["test", "-s", str(BUNDLE)]}}
    return {
        "name": f"{PREFIX}runtime",
        "image": settings.image,
        "imagePullPolicy": settings.pull_policy,
        "restartPolicy": "Always",
        "args": ["runtime", *options],
        "startupProbe": has_roots | {"periodSeconds": 1, "failureThreshold": 2**31 - 1},
        "resources": settings.sidecar_resources,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": SIDECAR_USER,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
