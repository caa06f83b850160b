"""Entry point of our processes: `python boot.py ENTRY ARGS...`.

The package is loaded as `_paceline`, with nothing added to `sys.path`. A script thus sees its own
environment's packages alone, even if they include another version of Paceline.
"""

import sys

_ENTRIES = {
    "agent": "_paceline.main",
    "python": "_paceline.runner.main",
    "notices": "_paceline.notices.courier",
    "trackers": "_paceline.libraries.trackers.ending",
    "mpi": "_paceline.frameworks.mpi_proxy",
}

if __name__ == "__main__":
    _folder = __file__.rpartition("/")[0]
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        del sys.path[0]
    _package = sys.modules["_paceline"] = type(sys)("_paceline")
    _package.__path__ = [_folder]
    __import__(_ENTRIES[sys.argv[1]], fromlist=["main"]).main(sys.argv[2:])
