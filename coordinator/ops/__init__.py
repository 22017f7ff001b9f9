"""Tools for operators: audit, recovery, health checks, provisioning and the timeline page."""
