"""Every message, record and token, and the keys that sign them. It does no I/O and reads no
clock."""
