"""`paceline.call`: a function on every rank."""

from __future__ import annotations

import base64
import contextlib
import os
import pickle
import pickletools
import shutil
import signal
import sys
import tempfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from paceline.agent.formats import events
from paceline.agent.formats.records import FOLDED, STDOUT, Output
from paceline.agent.system.digests import OWN_LINE
from paceline.api.called import KEY_VARIABLE, decrypted, encrypted
from paceline.api.jobs import Job, JobFailedError
from paceline.api.sigterm import DelayedSigterm
from paceline.backends.base import Placement, PlanContext
from paceline.job.detection import INSTALLED
from paceline.job.errors import UsageError
from paceline.job.secrets import mask_for
from paceline.runs import narration, store
from paceline.runs.history import History
from paceline.runs.run import Run
from paceline.runs.submit import submit

T = TypeVar("T")

_KEY = os.urandom(32).hex()

# A word in the function's pickle, and the framework that it means. The first wins.
_SIGNS = {"mpi4py": "mpi", "horovod": "horovod", "MultiWorkerMirroredStrategy": "tensorflow"}
_SIGNS |= {"init_process_group": "torch", "jax": "jax"}


class ElsewhereError(Exception):
    """The job succeeded, and its result is with the node that has rank 0."""


def call(function: Callable[..., T], /, *args: Any, **options: Any) -> T:
    """Run `function(*args)` on every rank, show its output, and return rank 0's result.

    `options` are those of `Job`. Raises `JobFailedError` with the cause, or `UsageError`. An
    interrupt stops the job, and so does SIGTERM if the job is local.
    """
    result: T = call_as(None, function, args, options)
    return result


def call_as(
    placement: Placement | None,
    function: Callable[..., Any],
    args: Sequence[Any],
    options: dict[str, Any],
) -> Any:
    """`placement`: as one node of the job."""
    for name in options.keys() & {"command", "no_python", "detach"}:
        raise UsageError(f"call() takes no {name}. To use that option, call submit(Job(...)).")
    with DelayedSigterm() as sigterm, tempfile.TemporaryDirectory(prefix="paceline-") as name:
        folder = Path(name)
        job = _prepare(folder, function, args, options)
        context = PlanContext(store.new_id(), {}, job._origins, placement, attachment=folder)
        if job._spec.on == "local":  # a platform's job goes on without us
            sigterm.begin()
        spec = replace(job._spec, secret=(*job._spec.secret, KEY_VARIABLE))
        run = submit(spec, context, lambda text: say(f"warning: {text}"))
        try:
            if placement:  # a preemption of this node, which the job may survive
                sigterm.pass_on_with(lambda: run.backend.signal(signal.SIGTERM))
            else:
                sigterm.pass_on_with(run.backend.stop)
            history, values = _follow(run, job._spec.show_ranks)
        except BaseException:
            run.backend.stop()
            run.wait()
            raise
    last = history.attempts - 1
    if history.state == "succeeded":
        if returned := values.get(("returned", last, 0)):
            return pickle.loads(decrypted(returned))
        if placement:
            raise ElsewhereError
        raise JobFailedError(run.id, None, "rank 0 exited with no result, or the log lost it")
    cause = history.failures[-1] if history.state == "failed" and history.failures else None
    raised = None
    if cause:
        with contextlib.suppress(Exception):  # there may be none, or it cannot be rebuilt
            data = decrypted(values["raised", cause.attempt, cause.rank])
            if mask_for(job._spec).data(data) == data:  # a traceback would print the secret
                raised = pickle.loads(data)
    ending = narration.outcome(history, run.created).text
    raise JobFailedError(run.id, cause.to_json() if cause else None, ending) from raised


def _prepare(
    folder: Path, function: Callable[..., Any], args: Sequence[Any], options: dict[str, Any]
) -> Job:
    if not callable(function):
        raise UsageError(f"call() takes a function, not {type(function).__name__}. Drop the ().")
    try:
        code, payload = cloudpickle.dumps(function), cloudpickle.dumps((function, tuple(args)))
    except Exception as error:
        problem = (
            f"the function or an argument cannot be pickled ({error}). Create that object inside "
            "the function."
        )
        raise UsageError(problem) from error
    shutil.copytree(Path(cloudpickle.__file__).parent, folder / "cloudpickle")  # no image needs it
    words = {x.partition(".")[0] for _, x, _ in pickletools.genops(code) if isinstance(x, str)}
    # The imports that unpickling makes anyway, where the warm start and `auto` can read them.
    home = getattr(function, "__module__", None) or "__main__"
    libraries = sorted(words & {"torch", "jax", "tensorflow"} & sys.modules.keys())
    by_name = b"_make_function" not in code and home != "__main__" and home in sys.modules
    defaults = {"name": getattr(function, "__name__", "call")}
    if framework := next((_SIGNS[word] for word in _SIGNS if word in words), None):
        defaults["framework"] = framework
    job = Job([folder / "call.py"], **(defaults | options))
    os.environ.setdefault(KEY_VARIABLE, _KEY)  # where back ends take secrets from
    # No archive can compress it once it is encrypted.
    payload = encrypted(zlib.compress(payload, 0 if job._spec.on == "local" else -1))
    (folder / "call.pickle").write_bytes(pickle.dumps(sys.version_info[:2]) + payload)
    # After the libraries, which can then be preloaded, and before the function's own module.
    own = _own_paths(job._spec.on == "local")
    paths = f"import os, sys\nsys.path[1:1] = map(os.path.abspath, {own!a})  {OWN_LINE}\n"
    lines = [*(f"import {name}\n" for name in libraries), paths]
    if by_name:
        lines.append(f"import {home}\n")
    (folder / "call.py").write_text(
        "".join(lines) + Path(__file__).with_name("called.py").read_text()
    )
    return job


def _own_paths(is_local: bool) -> list[str]:
    """Where the caller finds its own modules. Remotely, those within the code that is sent."""
    own = [os.path.abspath(path) for path in sys.path if not path.startswith(INSTALLED)]
    if is_local:
        return own
    return [path for path in map(os.path.relpath, own) if not path.startswith("..")]


def say(text: str) -> None:
    print(f"paceline: {narration.plain(text)}", file=sys.stderr)


def _follow(
    run: Run, ranks: Sequence[int] | None
) -> tuple[History, dict[tuple[str, int, int | None], bytes]]:
    """Through `sys.stdout`, which in a notebook is no file."""
    narrator = narration.Narrator()
    parts: dict[tuple[str, int, int | None], list[str]] = {}
    whole: dict[tuple[str, int, int | None], bytes] = {}
    open_lines: set[tuple[str, str]] = set()
    for item in run.records(follow=True):
        if isinstance(item, Output):
            if item.stream == FOLDED or (ranks and item.source not in map(str, ranks)):
                continue
            stream, key = sys.stdout if item.stream == STDOUT else sys.stderr, item[:2]
            for line in item.data.decode(errors="replace").splitlines(keepends=True):
                stream.write(line if key in open_lines else f"[{item.source}] {line}")
                (open_lines.discard if line[-1] in "\r\n" else open_lines.add)(key)
            stream.flush()
        elif isinstance(item, events.ValuePart):
            key3 = (item.what, item.attempt, item.rank)
            parts[key3] = [*(parts.get(key3, []) if item.part else []), item.data]
            if len(parts[key3]) == item.parts:
                whole[key3] = b"".join(map(base64.b64decode, parts.pop(key3)))
        elif item and (remark := narrator.tell(item)):
            say(remark.text.partition("\n")[0])
    narrator.history.close()
    return narrator.history, whole
