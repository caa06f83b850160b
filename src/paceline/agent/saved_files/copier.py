"""Decides when a node copies: before each attempt, and all along if it would take over."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from typing import Callable

from ..context import AgentContext
from ..formats.agent_config import AgentConfig
from ..formats.protocol import Membership
from ..system import code_folder, network
from ..system.line import TIMEOUT, Line, cut
from ..system.loop import Callback, Timer
from .fetching import Fetch, FetchOutcome
from .folder import SET_ASIDE, Folder, Stamp
from .serving import FileServer
from .wire import SERVICE

_SECOND_TRY = 2.0  # by then, a first node that has died is known to be lost
_SHORTEST_PAUSE = 5.0
_PAUSE_PER_SECOND = 10  # so that copying takes a small share of the network


def _outputs(config: AgentConfig, run: str) -> Folder:
    if config.platform_config and config.platform_config.platform == "sagemaker":
        # A record in the folder would come back from S3 to every node, as if they shared it. And
        # each node would upload its copy of a `Checkpoint`, which fetches what it needs itself.
        return Folder(config.output_dir, f"{run}/output-copies", signs=["random-0.pt"])
    return Folder(config.output_dir, f"{config.output_dir}/.paceline-copies")


class Copier:
    def __init__(self, context: AgentContext, token: str) -> None:
        self.port = 0
        self._context = context
        self._token = token
        self._folders: list[Folder] = []
        self._server = FileServer(self._folders, token, self._saved)
        self._problem = ""
        try:
            self._open(context.config)
        except OSError as error:
            self._problem = f"cannot exchange saved files with the other nodes: {error}"
        self._turn = threading.Lock()
        self._line: socket.socket | None = None
        self._attempt: Membership | None = None
        self._timer = Timer()

    def _open(self, config: AgentConfig) -> None:
        run = os.path.dirname(config.log)
        if not (config.platform_config and config.platform_config.shares_outputs):
            self._folders.append(_outputs(config, run))
        if os.path.isdir(code := code_folder.locate(run)):
            self._folders.append(Folder.of_the_code(code))
        listener = network.listen(config.host, 0)
        self.port = listener.getsockname()[1]
        threading.Thread(target=self._server.serve, args=(listener,), daemon=True).start()

    def before(self, attempt: Membership, then: Callback, fail: Callable[[str], None]) -> None:
        """Call `then` once its workers may start, or `fail`, unless it is cancelled first."""
        self._attempt = attempt

        def try_again(_: Exception) -> None:
            self._timer = self._context.loop.after(
                _SECOND_TRY, lambda: self._copy(attempt, then, give_up)
            )

        def give_up(error: Exception) -> None:
            fail(f"could not copy the files that the first node saved: {error}")

        if self._problem and attempt.nodes > 1:
            fail(self._problem)
            return
        if attempt.node_rank and attempt.files_port:
            self._copy(attempt, then, try_again)
            return
        if not attempt.node_rank:
            self._server.began = {attempt.attempt: time.time()}
            for folder in self._folders:
                with contextlib.suppress(OSError):
                    if (record := folder.read()).source != record.id:
                        folder.write(record._replace(source=record.id))
        then()

    def cancel(self) -> None:
        self._attempt = None
        self._timer.cancel()
        cut(self._line)

    def _saved(self, folder: Folder) -> dict[str, Stamp]:
        return folder.saved(self._context.script.revised_files)

    def _copy(
        self,
        attempt: Membership,
        then: Callback | None = None,
        otherwise: Callable[[Exception], None] | None = None,
    ) -> None:
        """With no callbacks, the workers are running."""
        loop, began = self._context.loop, time.monotonic()
        results: dict[str, FetchOutcome] = {}

        def work() -> Exception | None:
            try:
                with self._turn:
                    self._fetch_all(attempt, results, is_running=then is None)
            except Exception as error:  # whatever it was, no worker may start on half a copy
                return error
            return None

        def done(error: Exception | None) -> None:
            if self._attempt is not attempt:
                return
            if then:
                self._tell_of(results)
            if error and otherwise:
                otherwise(error)
                return
            if then:
                then()
            if attempt.node_rank == 1 and self._context.config.allows_takeover:
                pause = max(_SHORTEST_PAUSE, _PAUSE_PER_SECOND * (time.monotonic() - began))
                self._timer = loop.after(pause, lambda: self._copy(attempt))

        loop.in_a_thread(work, done)

    def _fetch_all(
        self, attempt: Membership, results: dict[str, FetchOutcome], is_running: bool
    ) -> None:
        with socket.socket(network.family(attempt.address)) as self._line:
            if self._attempt is not attempt:
                return
            self._line.settimeout(TIMEOUT)
            self._line.connect((attempt.address, attempt.files_port))
            with contextlib.closing(Line(self._line)) as line:
                line.greet(self._token, SERVICE)
                for index, folder in enumerate(self._folders):
                    fetch = Fetch(line, folder, self._saved)
                    results[folder.path] = fetch.run(index, None if is_running else attempt.attempt)

    def _tell_of(self, results: dict[str, FetchOutcome]) -> None:
        log, name = self._context.log, self._context.config.name
        for folder, result in results.items():
            if result.set_aside:
                kept = os.path.join(folder, SET_ASIDE)
                log.warn(f"{name} has moved its files that differ from the first node's to {kept}")
            if result.copied:
                files = "1 file" if result.copied == 1 else f"{result.copied} files"
                log.note(f"{name} has copied {files} from the first node, to {folder}")
