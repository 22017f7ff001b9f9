"""The SDKs that send commands: `Authority` and `Operator`."""
