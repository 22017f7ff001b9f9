"""`coordinator audit`."""

import click

from coordinator.cli import frame
from coordinator.cli.audit import checks, feeds, keeping, questions


@click.group(
    cls=frame.Group,
    commands=[
        *(checks.verify, checks.head, questions.replay, checks.diff, questions.history),
        *(questions.who, feeds.events, questions.timeline, feeds.export, feeds.stream),
        *(keeping.archive, keeping.trim, keeping.restore),
    ],
)
def audit() -> None:
    """Verify the log and ask it about the past, from Kafka or from archives.

    It takes only the root public key, and no worker. A TIME is ISO 8601, in this machine's zone if
    it names none, a date, `10m ago`, or the number of a batch.
    """
