"""The baseline: the same job, as a team would build it on etcd."""

import os

os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # or it logs each server that is started
