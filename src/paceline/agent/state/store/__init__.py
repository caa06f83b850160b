"""Where snapshots lie: the memory that the agent owns, and files."""
