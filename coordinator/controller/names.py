"""The labels, annotations and other names that the controller uses in Kubernetes."""

GROUP = "sandbox-coordinator.dev"
FINALIZER = f"{GROUP}/deleted-in-the-cell"
AUDIENCE = "sandbox-coordinator"
"""Of the token by which a runtime proves its pod."""
NETWORK_POLICY = "sandbox-coordinator"
RUNTIME_PORT = 7443

# Users set these.
RUNTIME = "sandbox-coordinator/runtime"
"""The label that opts in: `run` or `sidecar`."""
TEMPLATE = "sandbox-coordinator/template"
POLICY = "sandbox.users.io/policy"
"""By default, a SandboxClaim may add labels of this domain alone."""
SUSPEND_AFTER_IDLE = "sandbox-coordinator/suspend-after-idle"
CONTAINER = "sandbox-coordinator/container"
EXPOSE = "sandbox-coordinator/expose"

# The controller sets these labels on a pod, and lets nobody else set or change them.
ROLE = "sandbox-coordinator/role"
WORKSPACE = "sandbox-coordinator/workspace"
SANDBOX = "sandbox-coordinator/sandbox"

# The controller sets these annotations on a Sandbox.
SUSPENDED = "sandbox-coordinator/suspended"
"""It is there from a suspension until the next pod is enrolled. Once the cell has released the
session, it is the Sandbox's `metadata.generation`, and a pending sandbox then means a wake."""
RELEASING = "releasing"
RESUMED_POD = "sandbox-coordinator/resumed-pod"
"""The UID of a pod that goes on with the generation of an earlier pod."""
