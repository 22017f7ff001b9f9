pytest_plugins = ["coordinator.chaos.fixtures"]
