"""Paceline runs unchanged distributed training scripts.

The public interface is the `paceline` command. Every subpackage is private.
"""

__version__ = "0.1.0"
