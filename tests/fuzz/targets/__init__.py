"""One module for each kind of receiver. Importing a module registers its targets."""

from tests.fuzz.harness import TARGETS
from tests.fuzz.targets import api, client, leader, log, redis, replica, requests, runtime

__all__ = ["TARGETS", "api", "client", "leader", "log", "redis", "replica", "requests", "runtime"]
