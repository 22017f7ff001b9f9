"""A cell for stories: the real leader and real session tables, stepped by hand with no I/O."""

import random
import zlib
from collections import deque

from coordinator.engine.leader.inputs import ReadThrough
from coordinator.engine.leader.leader import Leader
from coordinator.engine.log.chain import Chain
from coordinator.engine.log.genesis import Keyring, genesis
from coordinator.engine.rules.status import replica_status, sandbox_status
from coordinator.protocol import commands as c
from coordinator.protocol.codec import encode
from coordinator.protocol.declaration import Declaration
from coordinator.protocol.directives import Notice
from coordinator.protocol.encryption import Cipher
from coordinator.protocol.enums import Lane
from coordinator.protocol.frames import Purpose, signed_bytes
from coordinator.protocol.keys import SigningKey
from coordinator.protocol.levels import LATEST_LEVEL
from coordinator.protocol.pushes import Push
from coordinator.protocol.records import Batch, Claim
from coordinator.protocol.replies import Replies
from coordinator.protocol.reports import Reports
from coordinator.protocol.timing import Timing
from coordinator.protocol.trust import TrustStore
from coordinator.protocol.values import MAX_ENVELOPE_MESSAGES, SandboxKey
from coordinator.sdk.replica.session_table import SessionTable
from coordinator.transport.ports import Record

NAME = "default"
WALL_MS = 1_800_000_000_000
KEYS = Keyring(*(SigningKey.from_seed(bytes([n]) * 32) for n in (1, 2, 3, 4, 5, 7)))


class FakeReplica:
    """A replica whose handlers do just what the story says."""

    def __init__(self, cell, name, capacity, enrolment=KEYS.enrolment, pool=NAME, **about):
        self.cell, self.name = cell, name
        key = SigningKey.from_seed(cell.random.randbytes(32))
        self.table = SessionTable(
            cell.trust, key, enrolment, pool, name=name, capacity=capacity, **about
        )
        self.id, self.cipher = self.table.id, Cipher(key)
        self.sends = self.receives = self.activates = self.acknowledges = self.prepares = True
        self.rate, self.unreachable, self.software = 1.0, (), None
        self.inbox, self.said, self.handler_runs = [], [], {}

    @property
    def now(self):
        return self.cell.now_ms / 1000 * self.rate

    def may_act_on(self, sandbox):
        """Say whether `Session.check` would pass."""
        handler_run = self.handler_runs.get(sandbox)
        return bool(handler_run and handler_run.usable and self.now < self.table.lease.grace_until)

    def send(self, *reports):
        body = Reports(ownership_partition=0, reports=reports)
        data = signed_bytes(self.table.key, Purpose.REPORTS, NAME, body)
        self.said.append(data)
        self.cell.put(Lane.REPORTS, data, self.software)

    def read(self, data):
        self.table.receive(self.open(data), self.now)

    def open(self, data):
        return self.cell.trust.open(Notice, Purpose.NOTICE, data, self.cipher)

    def act(self):
        table = self.table
        while self.receives and self.inbox:
            self.read(self.inbox.pop(0).data)
        for handler_run in list(table.changed):
            if not handler_run.ended:
                self._handle(handler_run)
        table.changed.clear()
        while self.prepares and table.to_prepare:
            table.prepared(table.to_prepare.pop(0))
        reports, table.outbox = list(table.outbox.values()), {}
        for start in range(0, len(reports) if self.sends else 0, MAX_ENVELOPE_MESSAGES):
            self.send(*reports[start : start + MAX_ENVELOPE_MESSAGES])

    def _handle(self, handler_run):
        assignment = handler_run.assignment
        self.handler_runs[assignment.take.sandbox] = handler_run
        if assignment.take.sandbox.startswith(self.unreachable):
            return
        if self.acknowledges or not handler_run.loaded:
            self.table.acknowledge(handler_run, assignment.revision.number)
        if self.activates and assignment.begin is None:
            self.table.request_activation(handler_run, None)
        elif self.activates:
            self.table.attach(handler_run)


class Cell:
    def __init__(self, receipts=False, timing=None, first_record=None, level=LATEST_LEVEL):
        self.timing = timing or Timing()
        self.random = random.Random(0)
        self.trust = TrustStore([KEYS.root.public], NAME)
        self.now_ms = self.wall_error_ms = self.broker_error_ms = 0
        first = genesis(KEYS, NAME, 0, workspace=NAME, pool=NAME, receipts=receipts, level=level)
        self.log, self.ciphers = [first_record or first], {}
        self.topics = {lane: [] for lane in Lane}
        self.replicas, self.replies, self.publications = {}, {}, []
        self.disconnected = self.waits_for_batches = False
        self.watch = lambda: None
        self.take_over()
        self.advance(self.timing.takeover_ms)

    @property
    def state(self):
        return self.leader.state

    @property
    def broker_wall_ms(self):
        return WALL_MS + self.now_ms + self.broker_error_ms

    def replay(self):
        chain = Chain(NAME, 0, KEYS.root.public)
        self.entries = [chain.read(offset, data) for offset, data in enumerate(self.log)]
        return chain

    def decisions(self):
        self.replay()
        return [d for batch in self.entries if isinstance(batch, Batch) for d in batch.decisions]

    def events(self, kind):
        return [e for d in self.decisions() for e in d.events if e.kind == kind]

    def take_over(self):
        """A new worker reads the log from its start and claims the cell."""
        chain = self.replay()
        nonce = self.random.randbytes(16)
        claim = Claim(incarnation=0, term=chain.end.term + 1, nonce=nonce, worker="w")
        self.log.append(signed_bytes(KEYS.cell, Purpose.CLAIM, NAME, claim, chain.state.level))
        chain.read(len(self.log) - 1, self.log[-1])
        now = self.now_ms
        self.leader = Leader(
            chain,
            KEYS.cell,
            self.timing,
            now_ms=now,
            broker_wall_ms=self.broker_wall_ms,
            last_batch_ms=now,
            disconnected_since_ms=now,
        )
        self.queues = {}
        for lane, records in self.topics.items():
            position = chain.state.inputs.get(lane)
            self.queues[lane] = deque(records[position.offset if position else 0 :])
        return self

    def limit_recovery(self, recovery_ms):
        """A worker with this `recovery_ms` takes over."""
        self.timing = Timing(recovery_ms=recovery_ms)
        return self.take_over().advance(self.timing.takeover_ms)

    def put(self, lane, data, key=None):
        record = Record(len(self.topics[lane]), key, data, self.broker_wall_ms)
        self.leader.wall.note_append(self.now_ms, record.at_ms)
        self.topics[lane].append(record)
        self.queues[lane].append(record)

    def turn(self, publish=True):
        """Decide and append one batch, if one is due."""
        queues = {**self.queues, Lane.REPORTS: deque()} if self.disconnected else self.queues
        self.leader.step(queues, self.now_ms, WALL_MS + self.now_ms + self.wall_error_ms)
        early_ms = 0 if self.waits_for_batches else self.timing.gather_ms
        if not self.leader.due(self.now_ms + early_ms):
            return any(queues.values())
        self.log.append(self.leader.close_batch(self.now_ms).record)
        publication = self.leader.accept(len(self.log) - 1, {})
        self.publications.append(publication)
        if publish:
            for to, data in publication.replies:
                if (cipher := self.ciphers.get(to.key)) is None:
                    continue  # this story did not send it
                for reply in self.trust.open(Replies, Purpose.REPLIES, data, cipher).replies:
                    self.replies[reply.digest] = reply
            fakes = {fake.id: fake for fake in self.replicas.values()}
            for post in publication.notices:
                if post.replica in fakes:
                    fakes[post.replica].inbox.append(post)
        return True

    def run(self):
        """Step until nothing more happens without time passing."""
        busy = True
        while busy:
            for fake in self.replicas.values():
                fake.act()
                self.watch()
            busy = self.turn()
        return self

    def advance(self, ms=0, leases=0):
        end, step = self.now_ms + ms + leases * self.timing.lease_ms, self.timing.heartbeat_ms // 2
        while self.now_ms < end:
            self.now_ms = min(end, (self.now_ms // step + 1) * step)
            if self.now_ms % step == 0 and not self.disconnected:
                self.note_lanes_read()
            for fake in self.replicas.values():
                fake.table.tick(fake.now)
                if self.now_ms % (2 * step) == 0 and not fake.table.ended:
                    fake.table.send_heartbeat(fake.now)
            self.run()
        return self

    def note_lanes_read(self):
        for queue in self.queues.values():
            queue.append(ReadThrough(self.now_ms))
        return self

    def join(self, name, capacity=100, **options):
        fake = self.replicas[name] = FakeReplica(self, name, capacity, **options)
        fake.table.send_heartbeat(fake.now)
        self.run()
        return fake

    def silence(self, name):
        self.replicas[name].sends = self.replicas[name].receives = False
        return self

    def request(self, command, command_id=None, life_ms=60_000):
        expires = (
            None if c.lane_of(command) is Lane.REVOCATIONS else WALL_MS + self.now_ms + life_ms
        )
        command_id = command_id or self.random.randbytes(8).hex()
        return c.Request(id=command_id, command=c.COMMANDS.encode(command), expires_ms=expires)

    def envelope(self, requests, lane=Lane.COMMANDS, key=KEYS.authority, cell=NAME):
        body = c.Requests(client=bytes(16), reply_partition=0, requests=tuple(requests))
        if key.public not in self.ciphers:
            self.ciphers[key.public] = Cipher(key)
        return signed_bytes(key, Purpose(lane), cell, body)

    def push(self, body, number, key=KEYS.authority, client=bytes(16)):
        """Return an envelope as its sender would push it, with the ticket that it was given."""
        ticket = self.leader.pushes.ticket_for((key.public.raw, client))
        push = Push(ticket=ticket, number=number, body=encode(body))
        self.ciphers.setdefault(key.public, Cipher(key))
        return signed_bytes(key, Purpose.PUSH, NAME, push)

    def push_commands(self, requests, number, key=KEYS.authority):
        body = c.Requests(client=bytes(16), reply_partition=0, requests=tuple(requests))
        return self.push(body, number, key)

    def deliver(self, request, lane=Lane.COMMANDS, key=KEYS.authority):
        self.put(lane, self.envelope([request], lane, key))
        if request.digest() not in self.run().replies:  # an unknown key waits for a batch
            self.advance(self.timing.heartbeat_ms)
        return self.replies.pop(request.digest(), None)

    def send(self, command, key=KEYS.authority, **options):
        """Return the refusal's reason, or None if the command was accepted."""
        reply = self.deliver(self.request(command, **options), c.lane_of(command), key)
        return reply.refusal and reply.refusal.reason

    def do(self, kind, sandbox, workspace=NAME, **fields):
        return self.send(kind(workspace=workspace, sandbox=sandbox, **fields))

    def admit(self, sandbox, generation="1", **fields):
        return self.do(c.Admit, sandbox, generation=generation, **fields)

    def admit_many(self, count, workspace=NAME, prefix="s"):
        names = [f"{prefix}{number}" for number in range(count)]
        commands = [c.Admit(workspace=workspace, sandbox=name, generation="1") for name in names]
        for start in range(0, count, MAX_ENVELOPE_MESSAGES):
            some = commands[start : start + MAX_ENVELOPE_MESSAGES]
            self.put(Lane.COMMANDS, self.envelope(map(self.request, some)))
        return self.run()

    def apply(self, prune=False, dry_run=False, **declared):
        """Send a declaration, and return the reply."""
        packed = zlib.compress(encode(Declaration(version=1, **declared)))
        command = c.Configure(declaration=packed, prune=prune, dry_run=dry_run)
        return self.deliver(self.request(command), key=KEYS.operator)

    def operate(self, kind, name, **fields):
        return self.send(kind(replica=self.replicas[name].id, **fields), KEYS.operator)

    def row(self, sandbox, workspace=NAME):
        return self.state.sandboxes[SandboxKey(workspace, sandbox)]

    def status(self, sandbox, workspace=NAME):
        return sandbox_status(self.row(sandbox, workspace))

    def where(self, sandbox, workspace=NAME):
        status = self.status(sandbox, workspace)
        return status.phase, status.owner, status.epoch

    def replica(self, name):
        row = self.state.replicas[self.replicas[name].id]
        return replica_status(row, len(self.state.index.loads[row.id].sessions))

    def actors(self, sandbox):
        return [fake.name for fake in self.replicas.values() if fake.may_act_on(sandbox)]
