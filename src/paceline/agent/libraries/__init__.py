"""One adapter for each library that a script may use. They run inside a worker."""
