/* Leases, directives, handover and revocation for one sandbox on two replicas: engine/rules/
 * {sessions,replicas,timers}.py and sdk/replica/{lease,session_table}.py.
 *
 * log.pml shows that only accepted batches are seen, and that they form one chain. So here the cell
 * is one process, each of its steps is an accepted batch, and a takeover only disturbs its clock.
 *
 * There are no channels. Whatever was sent may arrive at any later time, in any order, again or
 * never. A message that its receiver holds back for a missing directive is the same as a late one.
 * Timers count down, so a run may last any number of ticks.
 */

#ifndef LEASE
#define LEASE 2 /* ticks */
#endif
#ifndef BEATS
#define BEATS 3 /* heartbeats, shared between the replicas in any way */
#endif
#ifndef EPOCHS
#define EPOCHS 2
#endif
#ifndef REVOCATIONS
#define REVOCATIONS 1
#endif

/* The properties. Each is a variable so that a failure prints its name. */
bool one_owner = true;          /* check() never passes on both replicas */
bool bounded_revocation = true; /* one lease after a revocation it passes on neither */
bool unreached = true;          /* must fail under each REACH_ option */
#define require(property, condition) property = (condition); assert(property)

mtype = { PENDING, RESERVED, ACTIVE, RELEASING, TAKE, BEGIN, DROP };

/* The cell's state. Deadlines count from the last batch, and `elapsed` is the cell time since. */
typedef Row {
  byte heartbeat, deadline, latest;
  bool expired;
  mtype directive[3 * EPOCHS + 1]; /* by number, from 1 */
  byte lease[BEATS + 1]            /* by heartbeat: 1 + the directive that it names, or 0 */
}
Row row[2];
mtype phase = PENDING;
byte epoch, owner, drop_deadline, elapsed;
bool revoked;

/* A replica's state, in real ticks from now. */
typedef Ledger {
  byte beats, applied, lease_left;
  byte beat_left[BEATS + 1] /* what a lease for that heartbeat would still be worth */
}
Ledger ledger[2];

byte since_revoked; /* real ticks, for the property alone */

/* Session.check. The handler is taken to attach at once, which is when it passes soonest. */
#define BEGUN(r) (row[r].directive[ledger[r].applied] == BEGIN)
#define CHECK(r) (BEGUN(r) && ledger[r].lease_left > 0)

#define reduce(timer, by) timer = (timer > by -> timer - by : 0)
hidden byte i; /* scratch, never live between two steps */

/* Every batch logs cell time. */
inline batch() {
  reduce(row[0].deadline, elapsed);
  reduce(row[1].deadline, elapsed);
  reduce(drop_deadline, elapsed);
  elapsed = 0
}

/* A lease that can add no time is as good as lost. Forgetting it saves states. */
inline forget(r, h) {
#ifdef COUNT_FROM_RECEIPT
  skip
#else
  row[r].lease[h] = (ledger[r].beat_left[h] > ledger[r].lease_left -> row[r].lease[h] : 0)
#endif
}

inline direct(kind) {
  row[owner].latest++;
  row[owner].directive[row[owner].latest] = kind
}

/* sessions.released */
inline release() {
  if
  :: phase != RELEASING -> direct(DROP)
  :: else
  fi;
  phase = PENDING; owner = 0; drop_deadline = 0
}

/* sessions.end */
inline end_session() {
  if
  :: phase == RESERVED -> release()
  :: phase == ACTIVE -> direct(DROP); phase = RELEASING; drop_deadline = row[owner].deadline
  :: else
  fi
}

/* The replicas are alike, so the first owner can be called 0. */
inline reserve(r) {
  d_step { phase == PENDING && !revoked && !row[r].expired && epoch < EPOCHS && (epoch || !r) ->
    batch(); epoch++; owner = r; phase = RESERVED; direct(TAKE)
  }
}

/* replicas._renewed. `h` is any heartbeat that was sent after the last one answered. */
inline renew(r, h) {
  d_step { !row[r].expired && row[r].heartbeat < h && h <= ledger[r].beats ->
    batch();
    row[r].heartbeat = h;
    row[r].deadline = LEASE; /* never less than before, as the length is fixed */
    row[r].lease[h] = 1 + row[r].latest;
    forget(r, h)
  }
}

/* timers.due */
inline expire(r) {
  d_step { !row[r].expired && row[r].deadline <= elapsed ->
    batch();
    row[r].expired = true;
    if
    :: phase != PENDING && owner == r -> release()
    :: else
    fi
  }
}

/* LeaseTimer.use */
inline use(r, h) {
  d_step {
#ifdef NO_DIRECTIVE_NUMBER
    h <= BEATS && row[r].lease[h] ->
#else
    h <= BEATS && row[r].lease[h] && row[r].lease[h] - 1 <= ledger[r].applied ->
#endif
#ifdef COUNT_FROM_RECEIPT
    ledger[r].lease_left = LEASE;
#else
    if
    :: ledger[r].beat_left[h] > ledger[r].lease_left ->
      ledger[r].lease_left = ledger[r].beat_left[h]
    :: else
    fi;
#endif
    row[r].lease[h] = 0 /* counted from the send, a second copy would add nothing */
  }
}

#if BEATS > 4
#error "add an option for each further heartbeat to the two lists below"
#endif

/* One replica, and the cell's decisions about it. */
active [2] proctype replica() {
  do
  :: d_step { ledger[0].beats + ledger[1].beats < BEATS ->
      ledger[_pid].beats++; ledger[_pid].beat_left[ledger[_pid].beats] = LEASE
    }
  :: d_step { ledger[_pid].applied < row[_pid].latest -> ledger[_pid].applied++ }
  :: use(_pid, 1)
  :: use(_pid, 2)
  :: use(_pid, 3)
  :: use(_pid, 4)

  :: renew(_pid, 1)
  :: renew(_pid, 2)
  :: renew(_pid, 3)
  :: renew(_pid, 4)
  :: reserve(_pid)
  :: expire(_pid)
  od
}

/* While a session lasts, its owner's latest directive is the one that the cell waits on. */
#define ANSWERED (ledger[owner].applied == row[owner].latest)

active proctype cell() {
  do
  :: d_step { phase == RESERVED && ANSWERED -> batch(); phase = ACTIVE; direct(BEGIN) }

  /* A timeout, a drain or a suspend, at any moment. */
  :: d_step { phase == RESERVED || phase == ACTIVE -> batch(); end_session() }

  :: d_step { phase == RELEASING && ANSWERED -> batch(); release() }
#ifdef NO_WAIT
  :: d_step { phase == RELEASING -> batch(); release() }
#else
  :: d_step { phase == RELEASING && drop_deadline <= elapsed -> batch(); release() }
#endif

  :: d_step { REVOCATIONS && !revoked ->
#ifdef REACH_REVOCATION
      require(unreached, !(phase == ACTIVE && CHECK(owner)));
#endif
      batch(); revoked = true; end_session()
    }

  :: d_step { elapsed -> batch() }

  /* A takeover. The new leader counts from when it read the last batch, which may be long after it
   * was written, so cell time can fall back as far as that batch. */
#ifdef TAKEOVER_RUNS_AHEAD
  :: d_step { elapsed < LEASE -> elapsed++ }
#else
  :: d_step { elapsed -> elapsed-- }
#endif
  od
}

active proctype clock() {
  do
  :: d_step {
      for (i : 1 .. BEATS) {
        reduce(ledger[0].beat_left[i], 1); forget(0, i);
        reduce(ledger[1].beat_left[i], 1); forget(1, i)
      }
      reduce(ledger[0].lease_left, 1);
      reduce(ledger[1].lease_left, 1);
      elapsed = (elapsed < LEASE -> elapsed + 1 : LEASE); /* no deadline is further off */
      since_revoked = (revoked && since_revoked < LEASE -> since_revoked + 1 : since_revoked)
    }
  od
}

/* It can run in every state, so it sees every state. */
active proctype observer() {
#if defined(REACH_CONFIRMED_HANDOVER) || defined(REACH_WAITED_HANDOVER)
  CHECK(0) && epoch == 1;
#ifdef REACH_CONFIRMED_HANDOVER /* the old owner's only lease is still running */
  atomic { CHECK(1) && row[0].heartbeat == 1 && ledger[0].lease_left ->
#else /* the old owner was never told that it should stop */
  atomic { CHECK(1) && BEGUN(0) && !row[0].expired ->
#endif
    require(unreached, false)
  }
#else
  do
  :: d_step {
      require(one_owner, !(CHECK(0) && CHECK(1)));
      require(bounded_revocation, since_revoked < LEASE || !(CHECK(0) || CHECK(1)))
    }
  od
#endif
}
