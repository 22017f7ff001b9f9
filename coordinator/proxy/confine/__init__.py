"""Run an agent under Landlock and seccomp, as an ordinary user. This is Linux only."""
