"""Keeps a copy of each node's shards in the memory of the next node, so that they outlive it.

The nodes of an attempt form a ring. `state/next_node.py` is the ranks' side.
"""
