/* Claims, appends and the reader's rule: engine/log/chain.py and worker/{standby,term}.py.
 *
 * Two workers may claim, append or crash at any moment. A record that was ever sent may land at any
 * later time, several times or never, whatever has become of its writer. That covers late appends,
 * retries and lost acknowledgements. Every batch reserves the sandbox's next epoch.
 */

#ifndef RECORDS
#define RECORDS 5 /* claims and batches that are written */
#endif
#ifndef OFFSETS
#define OFFSETS 6 /* records that land, repeats included */
#endif

/* The properties. Each is a variable so that a failure prints its name. */
bool older_terms_fenced = true; /* no batch is accepted once a higher term has been claimed */
bool epochs_rise = true;        /* in the order in which the log accepts them */
bool only_accepted_visible = true;
bool never_halts = true;        /* no race between honest workers looks like damage */
bool unreached = true;          /* must fail under each REACH_ option */
#define require(property, condition) property = (condition); assert(property)

/* A record's index stands for its hash, so two claims always differ, as their nonces make them.
 * Record 0 is the genesis. */
typedef Record { bool is_claim; byte term, claim, seq, previous, epoch }
Record record[RECORDS + 1];
byte written;
byte topic[OFFSETS];
byte landed;

/* Readers 0 and 1 are the workers. The auditor reads each record as it lands, and so defines what
 * the log has accepted. A standby that has read to the end has the same chain, and borrows it. */
#define AUDITOR 2
typedef Chain { byte offset, claim, head }
Chain chain[3];
bool accepted[RECORDS + 1];

byte sent[2]; /* the record that a worker waits for, or 0 */
bool leading[2];

hidden byte id, tip_claim, tip_head; /* scratch, never live between two steps */
#define TERM(c) record[chain[c].claim].term
#define HEAD(c) record[chain[c].head]
#define UNMOVED (chain[w].claim == tip_claim && chain[w].head == tip_head)

/* Chain.read */
inline read(c) {
  id = topic[chain[c].offset];
  chain[c].offset++;
  if
  :: record[id].is_claim ->
    if
    :: record[id].term > TERM(c) -> chain[c].claim = id
    :: else
    fi
  :: else ->
    require(never_halts, record[id].term <= TERM(c));
    if
#ifndef NO_SEALING
    :: record[id].claim != chain[c].claim
#endif
#if !defined(NO_SEQUENCE) && !defined(NO_REPEAT_RULE)
    :: record[id].seq <= HEAD(c).seq
#endif
    :: else ->
#ifndef NO_SEQUENCE
      require(never_halts,
              record[id].seq == HEAD(c).seq + 1 && record[id].previous == chain[c].head);
#endif
      require(older_terms_fenced, record[id].term == TERM(c));
      require(epochs_rise, record[id].epoch > HEAD(c).epoch);
      chain[c].head = id
    fi
  fi
}

/* A worker that is deposed or restarted discards what it decided, and reads the log again. */
inline stand_by() {
  leading[w] = false; sent[w] = 0;
  chain[w].offset = 0; chain[w].claim = 0; chain[w].head = 0
}

inline publish() {
  require(only_accepted_visible, accepted[sent[w]]);
#ifdef REACH_TAKEOVER /* a worker builds on the batch of one that still acts as the leader */
  require(unreached, !(leading[1 - w] && chain[w].head && HEAD(w).claim == chain[1 - w].claim));
#endif
}

/* A worker reads to the log's end, and acts on it in the same step. A pause between the two needs
 * no step of its own, because nobody can tell it from a record that lands late. */
active [2] proctype worker() {
  byte w = _pid;
  do
  /* Standby._claim. It may come in any state, which stands for a crash and a restart. The
   * workers are alike, so the first to claim can be called 0. */
  :: d_step { written < RECORDS && (written || w == 0) ->
      stand_by();
      written++;
      record[written].is_claim = true;
      record[written].term = TERM(AUDITOR) + 1;
      sent[w] = written
    }

  /* It leads if it reads the log and finds its claim current, however soon that changes. */
  :: d_step { !leading[w] && sent[w] && chain[AUDITOR].claim == sent[w] ->
      chain[w].offset = landed; chain[w].claim = sent[w]; chain[w].head = chain[AUDITOR].head;
      leading[w] = true; sent[w] = 0
    }

  /* Leader.seal */
  :: d_step { leading[w] && !sent[w] && written < RECORDS ->
      written++;
      sent[w] = written;
      record[written].term = TERM(w);
      record[written].claim = chain[w].claim;
      record[written].seq = HEAD(w).seq + 1;
      record[written].previous = chain[w].head;
      record[written].epoch = HEAD(w).epoch + 1;
#ifdef PUBLISH_BEFORE_ACCEPT
      publish()
#endif
    }

  /* Term._append. The broker acknowledges a copy of the batch, and the worker reads what lies
   * between, until it meets the first copy or its tip moves. */
  :: d_step { leading[w] && sent[w] && topic[landed - 1] == sent[w] ->
      tip_claim = chain[w].claim; tip_head = chain[w].head;
#ifdef TRUST_THE_BROKER
      chain[w].offset = landed - 1;
#endif
      do
      :: UNMOVED && topic[chain[w].offset] != sent[w] -> read(w)
      :: else -> break
      od;
      if
      :: UNMOVED -> /* Leader.accept: the writer does not run the rule on its own batch */
        publish();
        chain[w].head = sent[w]; chain[w].offset++; sent[w] = 0
      :: else -> stand_by()
      fi
    }
  od
}

/* One process for each record. Their ids follow the workers', so the first is 2. */
active [RECORDS] proctype broker() {
  do
  :: d_step { _pid - 1 <= written && landed < OFFSETS ->
      topic[landed] = _pid - 1;
      landed++;
      read(AUDITOR);
      accepted[chain[AUDITOR].head] = true
    }
  od
}
