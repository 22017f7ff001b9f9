"""What the runtime, the supervisor and the credential service say to each other, and how."""
