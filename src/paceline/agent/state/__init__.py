"""Keeps the state of a training, and decides where it continues. It knows no library."""
