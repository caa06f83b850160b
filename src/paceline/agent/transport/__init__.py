"""The sockets between the nodes and the coordinator."""
