"""Copies what the job has saved: to nodes that share no disk, and off nodes that do not last.

Most scripts save on rank 0 and load on every rank. After a restart the other ranks would find no
checkpoint, and train on from another step than rank 0.
"""
