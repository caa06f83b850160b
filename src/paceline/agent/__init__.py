"""What runs on each node. Private.

Standard library only, Python 3.9 and later, relative imports only: `boot.py` loads this package
under another name into interpreters that have no Paceline installed.
"""
