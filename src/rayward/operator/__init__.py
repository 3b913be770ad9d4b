"""The operator process: configuration, leader election, servers, and the wiring of the reconcilers."""
