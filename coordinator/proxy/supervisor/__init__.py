"""The replica that applies each sandbox's policy to that sandbox's traffic."""
