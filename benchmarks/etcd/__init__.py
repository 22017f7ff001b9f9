"""The baseline: the same job, as a team would build it on etcd."""
