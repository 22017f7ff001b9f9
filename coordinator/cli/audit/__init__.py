"""`coordinator audit`."""

import click

from coordinator.cli.audit import archives, events, exports, integrity, queries
from coordinator.cli.base import Group


@click.group(
    cls=Group,
    commands=[
        *(integrity.verify, integrity.head, queries.replay, integrity.diff, queries.history),
        *(queries.who, events.events, queries.timeline, exports.export, exports.stream),
        *(archives.archive, archives.trim, archives.restore),
    ],
)
def audit() -> None:
    """Verify and query the log, from Kafka or from archives.

    It takes only the root public key, and no worker. A TIME is ISO 8601, in this machine's zone if
    it names none, a date, `10m ago`, or the number of a batch.
    """
