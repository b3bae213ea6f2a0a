"""Once JAX has started, it warns at every fork, so its tests get a process of their own."""

collect_ignore = ["isolated"]
