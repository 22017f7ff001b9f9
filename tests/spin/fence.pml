/* The runtime's fence: sdk/fence.py.
 *
 * The cell moves the sandbox whenever it likes, and check() passes only for the current session, as
 * lease.pml shows. That is not enough, because a replica can pause after check(). So every grant,
 * activation and write that was sent may reach the fence at any later time, again or never.
 */

#ifndef FENCE_EPOCHS
#define FENCE_EPOCHS 4
#endif

/* The properties. Each is a variable so that a failure prints its name. */
bool no_lower_epoch = true; /* no write is accepted under an epoch below one already accepted */
bool unreached = true;      /* must fail under each REACH_ option */
#define require(property, condition) property = (condition); assert(property)

byte reserved; /* the cell's epoch */
byte epoch;    /* the fence's */
bool thawed;
byte highest;  /* of the grants and writes that the fence accepted, for the property alone */

/* One process for each epoch. Which replica holds it makes no difference to the fence. */
active [FENCE_EPOCHS] proctype session() {
  byte mine = _pid + 1;
  bool receipt, activated, write_sent;

  d_step { reserved == mine - 1 -> reserved = mine };
  do
  /* Fence.accept. The same epoch is its owner attaching again. */
  :: d_step { mine >= epoch ->
      epoch = mine; thawed = false; receipt = true;
      highest = (mine > highest -> mine : highest)
    }

  /* The cell activates the current reservation, on its receipt. */
  :: d_step { receipt && reserved == mine -> activated = true }

  /* Fence.activate */
  :: d_step { activated && mine == epoch -> thawed = true }

  /* Session.check passes. */
  :: d_step { activated && reserved == mine -> write_sent = true }

  /* Fence.check */
  :: d_step { write_sent && thawed ->
      if
#ifndef NO_EPOCH_CHECK
      :: mine != epoch ->
#ifdef REACH_LATE_WRITE
        require(unreached, false);
#endif
        skip
#endif
      :: else -> require(no_lower_epoch, mine >= highest); highest = mine
      fi
    }
  od
}
