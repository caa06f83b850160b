"""The API server, through the official client."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

from paceline.backends import retrying
from paceline.backends.kubernetes.kinds import Manifest
from paceline.backends.remote import UnreachableError
from paceline.job.errors import UsageError, missing_extra

T = TypeVar("T")

_TIMEOUT = (5, 30)
_PAGE = "500"
_PASSING = (429, 500, 502, 503, 504)
_PAUSES = (0.1, 0.2, 0.4, 0.8)
_PATIENCE = 15.0
_MESSAGE_SIZE = 1 << 15
_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"


class ApiRefusedError(UnreachableError):
    """The server answered, with an error."""

    def __init__(self, status: int, message: str, retry_after: float = 0.0) -> None:
        super().__init__(f"Kubernetes said: {message.rstrip('.')}.")
        self.status = status
        self.retry_after = retry_after


class _ExecError(UsageError):
    def __init__(self, pod: str, complaint: str) -> None:
        refusal = re.match(r"Handshake status (\d+)", complaint)
        self.status = int(refusal[1]) if refusal else 0
        """Of a refused handshake, after which the command has not run."""
        problem = complaint.partition(" -+-+- ")[0].strip()[:200]
        remedy = "It needs the right pods/exec." if self.status == 403 else "Try again."
        super().__init__(f"cannot exec in {pod} ({problem}).", remedy=remedy)


def is_a_break(error: Exception) -> bool:
    return isinstance(error, UnreachableError) and not isinstance(error, ApiRefusedError)


def _with_retries(call: Callable[[], T]) -> T:
    """Each of our calls can be repeated, even if the server had carried it out."""
    return retrying.call(call, _PAUSES, lambda x: getattr(x, "status", 0) in _PASSING, _PATIENCE)


class Api:
    def __init__(self, context: str | None, namespace: str | None) -> None:
        try:
            import kubernetes
            from kubernetes.dynamic import DynamicClient
        except ImportError:
            raise missing_extra("kubernetes") from None
        self._sdk: Any = kubernetes
        logging.getLogger("urllib3").setLevel(logging.ERROR)
        self._settings = self._sdk.client.Configuration()
        self.context, self.namespace = self._sign_in(context)
        self.namespace = namespace or self.namespace
        self.server: str = self._settings.host
        self._skew = 0.0
        self._settings.retries = 0  # in an outage the callers back off, and say that they do
        self._settings.connection_pool_maxsize = 256
        dynamic: Any = DynamicClient  # its discovery would cost a second, and we know our paths
        self._client = dynamic(self._sdk.client.ApiClient(self._settings), None, lambda *_: None)

    def _sign_in(self, context: str | None) -> tuple[str | None, str]:
        config = self._sdk.config
        files = os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
        try:
            has_file = any(map(os.path.exists, files.split(os.pathsep)))
            if not (has_file or context) and os.path.exists(_ACCOUNT):
                config.load_incluster_config(self._settings)
                with open(_ACCOUNT) as file:
                    return None, file.read().strip()
            config.load_kube_config(files, context, self._settings)
            known, current = config.list_kube_config_contexts(files)
            chosen = next(entry for entry in known if entry["name"] == (context or current["name"]))
        except Exception as error:  # the loader lets YAML's errors and its plug-ins' through
            problem = str(error).partition("\n")[0].rstrip(".")
            remedy = "Check KUBECONFIG, and -o context against `kubectl config get-contexts`."
            raise UnreachableError(f"cannot use {files}: {problem}.", remedy=remedy) from None
        return chosen["name"], chosen["context"].get("namespace") or "default"

    def now(self) -> float:
        """By the server's clock, which its timestamps come from."""
        return time.time() + self._skew

    def path(self, api_version: str, kind: str, name: str = "") -> str:
        root = "/api/v1" if api_version == "v1" else f"/apis/{api_version}"
        return f"{root}/namespaces/{self.namespace}/{kind.lower()}s/{name}".rstrip("/")

    def get(self, path: str, **query: str) -> Manifest | None:
        """None if there is no such thing."""
        try:
            return self._json("get", path, query)
        except ApiRefusedError as error:
            if error.status == 404:
                return None
            raise

    def items(self, kind: str, **query: str) -> list[Manifest]:
        """A page may be empty and still not be the last."""
        found: list[Manifest] = []
        while True:
            page = self.get(self.path("v1", kind), limit=_PAGE, **query) or {}
            found += page.get("items") or []
            query["continue"] = page.get("metadata", {}).get("continue")
            if not query["continue"]:
                return found

    def post(self, path: str, body: Manifest) -> Manifest:
        return self._json("post", path, {}, body, "application/json")

    def apply(self, manifest: Manifest, **query: str) -> Manifest:
        """On the server's side, so that a repeat makes no second object."""
        path = self.path(manifest["apiVersion"], manifest["kind"], manifest["metadata"]["name"])
        query |= {"fieldManager": "paceline", "fieldValidation": "Strict"}
        return self._json("patch", path, query, manifest, "application/apply-patch+yaml")

    def patch(self, path: str, changes: Manifest) -> None:
        self._json("patch", path, {}, changes, "application/merge-patch+json")

    def delete(self, path: str, **query: str) -> None:
        try:
            self._json("delete", path, query)
        except ApiRefusedError as error:
            if error.status != 404:
                raise

    def stream(self, path: str, query: dict[str, str]) -> Iterator[bytes]:
        timeout = (_TIMEOUT[0], 300) if "follow" in query else _TIMEOUT
        response = self._request("get", path, query, _request_timeout=timeout)
        with self._translating(), contextlib.closing(response):
            yield from response.stream(1 << 16)

    def execute(self, pod: str, container: str, command: list[str], line: str = "") -> None:
        """`line`: for its standard input. The command prints nothing unless it fails."""
        _with_retries(lambda: self._execute_once(pod, container, command, line))

    def _execute_once(self, pod: str, container: str, command: list[str], line: str) -> None:
        from kubernetes.stream import stream

        # A client of its own, since `stream` rewires the one that it is given.
        core = self._sdk.client.CoreV1Api(self._sdk.client.ApiClient(self._settings))
        run: Any = stream
        options = {"container": container, "command": command, "stdout": True, "stderr": True}
        options |= {"stdin": bool(line), "_preload_content": False}
        try:
            session = run(core.connect_get_namespaced_pod_exec, pod, self.namespace, **options)
            with contextlib.closing(session):
                for start in range(0, len(line), _MESSAGE_SIZE):
                    session.write_stdin(line[start : start + _MESSAGE_SIZE])
                session.run_forever(timeout=_TIMEOUT[1])
                complaint = "no answer" if session.is_open() else str(session.read_all())
        except Exception as error:  # the websocket's errors come in many classes
            complaint = str(getattr(error, "reason", None) or error) or type(error).__name__
        if complaint:
            raise _ExecError(pod, complaint)

    def _json(
        self,
        method: str,
        path: str,
        query: dict[str, str],
        body: Manifest | None = None,
        content_type: str | None = None,
    ) -> Manifest:
        options = {"body": body, "content_type": content_type, "_request_timeout": _TIMEOUT}
        response = self._request(method, path, query, **options)
        with contextlib.suppress(KeyError, ValueError):
            self._skew = parsedate_to_datetime(response.headers["Date"]).timestamp() - time.time()
        with self._translating():
            return dict(json.loads(response.data))

    def _request(self, method: str, path: str, query: dict[str, str], **options: Any) -> Any:
        options |= {"query_params": list(query.items()), "serialize": False}

        def try_once() -> Any:
            with self._translating():
                return self._client.request(method, path, **options)

        return _with_retries(try_once)

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        from urllib3.exceptions import HTTPError

        try:
            yield
        except (HTTPError, OSError, ValueError) as error:
            cause = getattr(error, "reason", error)
            problem = str(getattr(cause, "__cause__", None) or cause)[:200]
            raise UnreachableError(f"cannot reach {self.server}: {problem}.") from None
        except Exception as error:
            if not (hasattr(error, "status") and hasattr(error, "body")):
                raise
            raise ApiRefusedError(error.status, _message(error), _retry_after(error)) from None


def _retry_after(error: Any) -> float:
    seconds = str((error.headers or {}).get("Retry-After", ""))
    return float(seconds) if seconds.isdigit() else 0.0


def _message(error: Any) -> str:
    try:
        return str(json.loads(error.body)["message"])[:1000]
    except (TypeError, ValueError, KeyError):
        return f"{error.status} {error.reason}"
