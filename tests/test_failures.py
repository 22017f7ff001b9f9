"""Faults that systems of this kind are known to have had, and the test that rules out each."""

from pathlib import Path

import pytest

FAILURES = {
    "a frozen worker wakes": "real/test_workers.py a_worker_frozen_for_longer_than_a_lease",
    "a grant comes too late": "engine/rules/test_leases.py a_grant_delayed_past_its",
    "renewals vanish": "real/test_chaos.py a_replica_whose_renewals_vanish",
    "a wall clock is an hour out": "chaos/test_clocks.py never_two_owners",
    "a very full replica dies": "real/test_ownership.py ten_thousand_sessions_move",
    "a reply is lost": "real/test_workers.py a_retry_across_a_cold_start",
    "a command id is reused": "engine/rules/test_commands.py a_command_id_with_other_content",
    "an old owner reports": "engine/rules/test_leases.py the_previous_owner_is_refused_and_audited",
    "a burst of resumes": "engine/rules/test_placement.py a_thousand_resumes_at_once",
    "a grant is never sent": "worker/test_workers.py a_worker_killed_between_reserving",
    "a very long suspend": "sdk/test_fence.py a_long_suspend_resumes_on_fresh_authority",
    "an old memory image": "sdk/test_fence.py a_restored_memory_image_stays_frozen",
    "the same policy again": "engine/rules/test_revisions.py an_identical_policy_published",
    "a revocation comes first": "real/test_ownership.py a_revocation_overtakes_an_admission",
    "leases without directives": "engine/rules/test_leases.py leases_without_their_directives",
    "a handler hangs": "sdk/test_replica.py a_hung_handler_holds_up_neither",
    "partitions are added": "real/test_operations.py adding_partitions_leaves_cells",
    "the log is trimmed": "real/test_outages.py a_trimmed_log_and_a_wiped_redis",
    "it is trimmed behind an archive": "real/test_audit.py the_log_is_trimmed_only_behind",
    "the log is recreated": "real/test_log_loss.py the_cell_halts_until_an_operator",
    "junk precedes a revocation": "real/test_ownership.py junk_of_every_kind_stalls_no_lane",
    "a stale Redis is promoted": "real/test_chaos.py three_brokers_and_sentinel",
    "Redis evicts or fills": "real/test_outages.py a_redis_that_is_full_or_evicts",
    "Kafka stops": "real/test_outages.py sessions_stop_without_kafka_and_reopen",
    "two claims on one term": "real/test_workers.py rival_claims_on_one_term",
    "a rotation past a paused worker": "worker/test_rotation.py the_cell_key_rotates_while",
    "the lease is shortened": "engine/rules/test_leases.py a_shorter_lease_waits",
    "a dead replica is replayed": "engine/rules/test_leases.py replaying_a_dead_replicas_join",
    "a worker and a replica die": "worker/test_workers.py a_worker_and_a_replica_lost_together",
}


@pytest.mark.parametrize("failure", FAILURES)
def test_it_still_has_its_test(failure):
    file, name = FAILURES[failure].split()
    assert f"def test_{name}" in (Path(__file__).parent / file).read_text()
