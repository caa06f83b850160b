"""The script that `paceline.call` runs on every rank. It is copied, and imports nothing of ours."""

import base64
import contextlib
import hashlib
import os
import pickle
import sys
import zlib

KEY_VARIABLE = "_PACELINE_CALL_KEY"

_NONCE = 16
_PART = 3 << 17
_LIMIT = 16 << 20


def encrypted(data: bytes) -> bytes:
    """Others may read a job's code and its log, but not its secrets, of which the key is one."""
    nonce = os.urandom(_NONCE)
    return nonce + _with_key_stream(data, nonce)


def decrypted(data: bytes) -> bytes:
    return _with_key_stream(data[_NONCE:], data[:_NONCE])


def _with_key_stream(data: bytes, nonce: bytes) -> bytes:
    """SHAKE-256 as a stream cipher, since the workers may have only the standard library."""
    seed, parts = os.environ[KEY_VARIABLE].encode() + nonce, []
    for at in range(0, len(data), _PART):
        part = data[at : at + _PART]
        stream = hashlib.shake_256(seed + at.to_bytes(8, "big")).digest(len(part))
        mixed = int.from_bytes(part, "big") ^ int.from_bytes(stream, "big")
        parts.append(mixed.to_bytes(len(part), "big"))
    return b"".join(parts)


def _deliver(what: str, value: object) -> None:
    """Through the log, the one way back that every platform has."""
    import cloudpickle

    data = cloudpickle.dumps(value)
    if len(data) > _LIMIT:
        raise ValueError(f"the result is over {_LIMIT >> 20} MiB. Save it in PACELINE_OUTPUT_DIR")
    data = encrypted(data)
    parts = [data[at : at + _PART] for at in range(0, len(data), _PART)]
    for at, part in enumerate(parts):
        text = base64.b64encode(part).decode()
        vars(sys.modules["_paceline"])["probe"].deliver(what, at, len(parts), text)


def _main() -> None:
    with open(os.path.join(os.path.dirname(__file__), "call.pickle"), "rb") as file:
        theirs, ours = pickle.load(file), sys.version_info[:2]
        if theirs != ours:
            versions = (".".join(map(str, version)) for version in (theirs, ours))
            problem = "the caller has Python {} and the workers {}".format(*versions)
            sys.exit(f"{problem}. Use the same version for both")
        function, arguments = pickle.loads(zlib.decompress(decrypted(file.read())))
    try:
        result = function(*arguments)
    except Exception as error:
        with contextlib.suppress(Exception):  # its text is reported in any case
            _deliver("raised", error)
        raise
    if os.environ["RANK"] == "0":
        _deliver("returned", result)


if __name__ == "__main__":
    _main()
