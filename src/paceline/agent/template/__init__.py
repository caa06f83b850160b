"""What runs in the template: the process that imports once, and forks warm workers."""
