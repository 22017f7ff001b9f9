"""The production worker, SDKs and fence on a virtual clock and network, all from one seed."""
