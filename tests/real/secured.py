"""A real Kafka and a real Redis that demand TLS, passwords or certificates, and enforce ACLs."""

import asyncio
import secrets
import ssl
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import product

import tomli_w
from aiokafka.protocol.admin import CreateAclsRequest
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from redis.asyncio import Redis
from redis.exceptions import RedisError

from coordinator.config import KafkaSettings
from coordinator.dev.local import programs, servers
from coordinator.dev.local.processes import HOST, ProcessGroup, free_ports
from coordinator.errors import Unavailable
from coordinator.files import write_durably
from coordinator.proxy import certificates
from coordinator.replay.log_reader import records
from coordinator.transport.connection import connect
from coordinator.transport.kafka.bus import admin
from tests.real.conftest import until

EXAMPLE_POOLS = "acme", "east", "everyone", "nodes", "acme-dedicated"
LOGINS = {
    "worker": ("SASLTLS", "SCRAM-SHA-512"),
    "authority": ("SASLTLS", "PLAIN"),
    "operator": ("MUTUAL", None),
    "authority.rival": ("MUTUAL", None),
    "replica.rival": ("MUTUAL", None),
    "auditor": ("SASLPLAIN", "SCRAM-SHA-256"),
    "api": ("SASLTLS", "SCRAM-SHA-256"),
    "replica": ("MUTUAL", None),
    **{f"replica.{pool}": ("MUTUAL", None) for pool in EXAMPLE_POOLS},
    "siem": ("MUTUAL", None),
    "usage": ("MUTUAL", None),
    "doctor": ("MUTUAL", None),
    "admin": ("SASLTLS", "SCRAM-SHA-512"),
}
"""Each user's Kafka listener and SASL mechanism."""
SCRAM = "SCRAM-SHA-256", "SCRAM-SHA-512"
BY_SENTINEL = ("worker", "replica")
PROTOCOLS = {
    "PLAINTEXT": "PLAINTEXT",
    "CONTROLLER": "PLAINTEXT",
    "TLS": "SSL",
    "MUTUAL": "SSL",
    "SASLTLS": "SASL_SSL",
    "SASLPLAIN": "SASL_PLAINTEXT",
}
CODES = {
    "topic": 2,
    "group": 3,
    "cluster": 4,
    "All": 2,
    "Read": 3,
    "Write": 4,
    "Create": 5,
    "Delete": 6,
    "literal": 3,
    "prefixed": 4,
    "Describe": 8,
    "DescribeConfigs": 10,
}
ALLOW = 3


class Secured:
    def __init__(self, folder):
        self.folder, self.processes = folder, ProcessGroup(folder / "logs")
        names = [*PROTOCOLS, "redis", "sentinel"]
        self.ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.passwords = {user: secrets.token_hex(12) for user in (*LOGINS, "root")}
        for user, password in self.passwords.items():
            write_durably(folder / f"{user}.password", f"{password}\r\n".encode())
        self._forgotten = 0
        self._certify()

    def _certify(self):
        def save(name, certificate, key):
            (self.folder / f"{name}.crt").write_bytes(certificate.public_bytes(certificates.PEM))
            plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            write_durably(self.folder / f"{name}.key", key.private_bytes(certificates.PEM, *plain))

        for name in ("stranger", "ca"):
            save(name, root := certificates.root(name, key := certificates.new_key()), key)
        issuer, now = certificates.Issuer(root.subject, key), datetime.now(UTC)
        life = now - timedelta(days=1), now + timedelta(days=1)
        known_as = [
            x509.SubjectAlternativeName([x509.IPAddress(certificates.as_ip(HOST))]),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key()),
        ]
        for name in ("server", "legacy", *LOGINS):
            subject, own = x509.Name.from_rfc4514_string(f"CN={name}"), certificates.new_key()
            uses = certificates.leaf_extensions()
            # Kafka's and Redis's has no authority key identifier, like those of older Strimzi.
            extra = known_as[:1] if name == "legacy" else known_as
            save(
                name, certificates.issue(issuer, subject, own.public_key(), life, uses, extra), own
            )

    async def start(self):
        await asyncio.gather(self._start_kafka(), self._start_redis())

    async def _start_kafka(self):
        store = self.folder / "server.pem"
        store.write_text("".join((self.folder / f"legacy.{x}").read_text() for x in ("key", "crt")))
        listeners = [f"{name}://{HOST}:{self.ports[name]}" for name in PROTOCOLS]
        settings = {
            "listeners": ",".join(listeners),
            "advertised.listeners": ",".join(listeners),
            "listener.security.protocol.map": ",".join(map(":".join, PROTOCOLS.items())),
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS",
            "sasl.enabled.mechanisms": "SCRAM-SHA-512,SCRAM-SHA-256,PLAIN",
            "listener.name.saslplain.sasl.enabled.mechanisms": "SCRAM-SHA-256",
            "listener.name.mutual.ssl.client.auth": "required",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": store,
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.folder / "ca.crt",
        }
        login, scram = "org.apache.kafka.common.security", []
        for user, (listener, mechanism) in LOGINS.items():
            module, password = f"{login}.scram.ScramLoginModule required;", self.passwords[user]
            if mechanism == "PLAIN":
                module = f'{login}.plain.PlainLoginModule required user_{user}="{password}";'
            scram += [f"--add-scram={each}=[name={user},password={password}]" for each in SCRAM]
            if mechanism:
                settings[f"listener.name.{listener}.{mechanism}.sasl.jaas.config".lower()] = module
        jvm = [servers.QUICK_START, "-Dorg.slf4j.simpleLogger.log.kafka.authorizer.logger=info"]
        ports = self.ports["PLAINTEXT"], self.ports["CONTROLLER"]
        command = servers.kafka_command(self.folder / "kafka", *ports, settings, jvm, None, scram)
        self.processes.start("kafka", await command)

        async def answers():
            self.processes.require_running("kafka")
            return await servers.kafka_answers(self.superuser)

        await until(answers)

    async def _start_redis(self):
        program, root = str(await programs.find(programs.REDIS)), self.passwords["root"]
        common = [
            *(f"bind {HOST}", "port 0", "tls-replication yes", f"dir {self.folder}"),
            *("tls-cert-file legacy.crt", "tls-key-file legacy.key", "tls-ca-cert-file ca.crt"),
            *("user default off", f"user root on >{root} ~* &* +@all"),
        ]
        watching = [f"monitor Primary {HOST} {self.ports['redis']} 1", "auth-user Primary root"]
        watching = [f"sentinel {line}" for line in (*watching, f"auth-pass Primary {root}")]
        for name, own, flags in (
            ("redis", ['save ""'], []),
            ("sentinel", watching, ["--sentinel"]),
        ):
            file = self.folder / f"{name}.conf"
            file.write_text("\n".join([*common, f"tls-port {self.ports[name]}", *own, ""]))
            self.processes.start(name, [program, str(file), *flags])

            async def answers(name=name):
                self.processes.require_running(name)
                try:
                    return await self.ask(name, "PING")
                except RedisError:
                    return False

            await until(answers)

    @property
    def superuser(self):
        return KafkaSettings(bootstrap=f"{HOST}:{self.ports['PLAINTEXT']}")

    async def ask(self, server, *command, user="root"):
        files = {"ca_certs": "ca.crt", "certfile": "server.crt", "keyfile": "server.key"}
        url = f"rediss://{user}:{self.passwords[user]}@{HOST}:{self.ports[server]}"
        options = {f"ssl_{name}": str(self.folder / file) for name, file in files.items()}
        options["ssl_exclude_verify_flags"] = [ssl.VERIFY_X509_STRICT]
        async with Redis.from_url(url, **options) as client:
            return await client.execute_command(*command)

    def sections(self, user):
        """Return the [kafka] and [redis] sections of that user's configuration."""
        listener, mechanism = LOGINS[user]
        ca = {"ca_file": str(self.folder / "ca.crt")}
        own = {"cert_file": f"{self.folder}/{user}.crt", "key_file": f"{self.folder}/{user}.key"}
        login = {"username": user, "password_file": f"{self.folder}/{user}.password"}
        kafka = {"bootstrap": f"{HOST}:{self.ports[listener]}"}
        kafka |= {"sasl": mechanism, **login} if mechanism else own
        kafka |= {} if listener == "SASLPLAIN" else {"tls": True, **ca}
        redis = {"url": f"rediss://{HOST}:{self.ports['redis']}/0", **ca, **own, **login}
        if user in BY_SENTINEL:
            redis |= {"url": "rediss://Primary/0", "sentinels": f"{HOST}:{self.ports['sentinel']}"}
            redis |= {f"sentinel_{name}": value for name, value in login.items()}
        return {"kafka": kafka, "redis": redis}

    def config(self, user, values):
        path = self.folder / f"{user}.toml"
        path.write_text(tomli_w.dumps(values | self.sections(user)))
        return path

    async def grant(self, user, printed):
        """Grant the ACLs of one entry of `coordinator acl --json`."""
        by_password, by_certificate = f"User:{user}", f"User:CN={user}"
        async with admin(self.superuser) as client:
            for principal, acl in product((by_password, by_certificate), printed["kafka"]):
                what = CODES[acl["type"]], acl["name"], CODES[acl["pattern"]]
                request = CreateAclsRequest(*what, principal, "*", CODES[acl["operation"]], ALLOW)
                [(code, message)] = (await client._send_request(request)).creation_responses
                assert code == 0, message
        for server in ("redis", "sentinel"):
            if rules := printed[server]:
                password = f">{self.passwords.setdefault(user, secrets.token_hex(12))}"
                await self.ask(server, "ACL", "SETUSER", user, *rules.split(), password)

    async def denials(self):
        """Return everything that either server has refused, even if no client reported it."""
        output = self._kafka_log()[self._forgotten :]
        logged = [*await self.ask("redis", "ACL", "LOG"), *await self.ask("sentinel", "ACL", "LOG")]
        return [line for line in output if " is Denied " in line] + logged

    async def forget_denials(self):
        self._forgotten = len(self._kafka_log())
        await self.ask("redis", "ACL", "LOG", "RESET")

    def _kafka_log(self):
        return (self.folder / "logs" / "kafka.log").read_text().splitlines()

    async def everything_readable(self, config):
        """Try every topic and every key as that user, and return all that came back."""
        found, prefix = [], f"{config.kafka.prefix}."
        async with admin(self.superuser) as client:
            topics = [
                name.removeprefix(prefix) for name in await client.list_topics() if prefix in name
            ]
        async with connect(config) as connection:
            for topic in topics:
                with suppress(Unavailable):
                    for partition in range(await connection.bus.partitions(topic)):
                        there = replace(connection, partition=partition)
                        async for record in records(
                            there, topic, *await there.bus.bounds(topic, partition)
                        ):
                            found += [record.key or b"", record.value]
            client, tries = connection.projection.client, [("KEYS", "*"), ("SCAN", 0)]
            for key in await self.ask("redis", "KEYS", "*"):
                fields = []
                if await self.ask("redis", "TYPE", key) == b"hash":
                    fields = await self.ask("redis", "HKEYS", key)
                tries += [("GET", key), ("HGETALL", key), ("ZRANGEBYSCORE", key, "-inf", "+inf")]
                tries += [("HGET", key, field) for field in fields]
            for command in tries:
                with suppress(RedisError):
                    found.append(repr(await client.execute_command(*command)).encode())
        return b"".join(found)

    def stop(self):
        self.processes.kill_all()
