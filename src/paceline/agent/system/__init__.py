"""The operating system: the event loop, processes, sockets and devices."""
