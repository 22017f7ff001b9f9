"""mitmproxy and Squid, each set up to do our work: intercept, check a rule, add a secret, log."""

import asyncio
import shutil
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from cryptography.hazmat.primitives import serialization

from benchmarks.proxy.generator import Way
from benchmarks.servers import CHECKOUT
from coordinator.dev.demo.proxy.agent import PLACEHOLDER
from coordinator.dev.local.processes import HOST, ProcessGroup, free_ports, until
from coordinator.proxy import certificates

MITMPROXY = "mitmproxy==11.0.2"

_ADDON = """
from mitmproxy import http

def requestheaders(flow):
    request = flow.request
    if request.method != "GET" or request.host != "localhost" or not request.path.startswith("/"):
        flow.response = http.Response.make(403)
    elif request.headers.get("authorization") == "Bearer {placeholder}":
        request.headers["authorization"] = "Bearer {secret}"

def responseheaders(flow):
    flow.response.stream = "content-length" not in flow.response.headers
"""
_SQUID = """
http_port {host}:{port} ssl-bump tls-cert={folder}/mitmproxy-ca.pem generate-host-certificates=on
sslcrtd_program /usr/lib/squid/security_file_certgen
ssl_bump bump all
tls_outgoing_options cafile={folder}/upstream.pem
acl upstream dstdomain -n localhost
acl reads method GET CONNECT
acl paths urlpath_regex ^/
acl placeholder req_header Authorization ^Bearer.{placeholder}$
http_access allow upstream CONNECT
http_access allow upstream reads paths
http_access deny all
request_header_access Authorization deny placeholder
request_header_replace Authorization Bearer {secret}
cache deny all
read_ahead_gap 256 KB
hosts_file {folder}/hosts
dns_nameservers {host}
udp_incoming_address {host}
pinger_enable off
access_log stdio:{folder}/access.log
cache_log {folder}/cache.log
pid_filename none
netdb_filename none
visible_hostname squid.test
shutdown_lifetime 0 seconds
"""


def private_pem(key: certificates.PrivateKey) -> bytes:
    plain = serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    return key.private_bytes(certificates.PEM, *plain)


def _mitmdump() -> Path:
    """It has a virtual environment of its own, because it pins libraries that we use too."""
    folder = CHECKOUT / "build" / MITMPROXY.replace("==", "-")
    if not (program := folder / "bin" / "mitmdump").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin" / "pip", "install", "--quiet", MITMPROXY], check=True)
    return program


def _squid() -> str:
    program = shutil.which("squid") or shutil.which("squid", path="/usr/sbin")
    if program is None or b"--with-openssl" not in subprocess.check_output([program, "-v"]):
        raise SystemExit("The comparison needs Squid with TLS: apt-get install squid-openssl")
    return program


@asynccontextmanager
async def peers(direct: Way) -> AsyncIterator[dict[str, Way]]:
    mitmdump, squid, ports = _mitmdump(), _squid(), free_ports(2)
    with TemporaryDirectory() as name:
        folder, key = Path(name), certificates.new_key()
        folder.chmod(0o777)  # under root, Squid changes to a user of its own
        root = certificates.root("peers", key).public_bytes(certificates.PEM)
        values = {
            "placeholder": PLACEHOLDER,
            "secret": direct.token,
            "folder": folder,
            "host": HOST,
        }
        for file, content in {
            "mitmproxy-ca.pem": (private_pem(key) + root).decode(),
            "root.pem": root.decode(),
            "upstream.pem": direct.roots.read_text(),
            "hosts": f"{HOST} localhost\n",
            "addon.py": _ADDON.format(**values),
            "squid.conf": _SQUID.format(port=ports[1], **values),
        }.items():
            (folder / file).write_text(content)
        settings = f"confdir={folder}", f"ssl_verify_upstream_trusted_ca={folder}/upstream.pem"
        options = [f"--set={each}" for each in (*settings, "connection_strategy=lazy")]
        options += f"--listen-host={HOST}", f"--listen-port={ports[0]}", f"-s{folder}/addon.py"
        processes = ProcessGroup(folder)
        try:
            processes.start("mitmproxy", [str(mitmdump), *options])
            processes.start("squid", [squid, "-N", "-f", str(folder / "squid.conf")])
            ways = {}
            for peer, port in zip(processes, ports, strict=True):
                await _until_listening(processes, peer, port)
                ways[peer] = Way(direct.target, folder / "root.pem", PLACEHOLDER, f"{HOST}:{port}")
            yield ways
        finally:
            processes.kill_all()


async def _until_listening(processes: ProcessGroup, name: str, port: int) -> None:
    async def probe() -> bool:
        processes.require_running(name)
        try:
            (await asyncio.open_connection(HOST, port))[1].close()
        except OSError:
            return False
        return True

    await until(probe, f"{name} to listen")
