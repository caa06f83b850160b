"""OCI's SDK: signing in, and calls that are safe to repeat."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from paceline.backends import retrying
from paceline.backends.remote import UnreachableError
from paceline.job.errors import UsageError, missing_extra

SIGN_IN = ("auth", "config", "profile", "endpoint")

_METHODS = ("config", "session", "resource_principal")
_PAUSES = (0.5, 1.0, 2.0, 4.0)


class OciRefusedError(UnreachableError):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(f"OCI said: {message.rstrip('.')} ({status} {code}).")
        self.status = status


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, OciRefusedError):
        return error.status == 429 or error.status >= 500
    return isinstance(error, UnreachableError)


def supports_multi_node() -> bool:
    """By the model's file, since importing the SDK takes seconds. With no SDK, as a new one."""
    spec = importlib.util.find_spec("oci")
    model = "data_science/models/multi_node_job_infrastructure_configuration_details.py"
    return not (spec and spec.origin) or (Path(spec.origin).parent / model).exists()


class OciClient:
    def __init__(self, settings: Mapping[str, str]) -> None:
        os.environ.setdefault("OCI_PYTHON_SDK_NO_SERVICE_IMPORTS", "true")  # an old one loads all
        try:
            import oci
            import oci.data_science
            import oci.loggingsearch
        except ImportError:
            raise missing_extra("oci") from None
        self._sdk: Any = oci
        try:
            config, signer = self._sign_in(settings)
            options = {
                "retry_strategy": self._sdk.retry.NoneRetryStrategy(),
                "circuit_breaker_strategy": self._sdk.circuit_breaker.NoCircuitBreakerStrategy(),
                **({"signer": signer} if signer else {}),
                **({"service_endpoint": settings["endpoint"]} if "endpoint" in settings else {}),
            }
            self.jobs = self._sdk.data_science.DataScienceClient(config, **options)
            self._config, self._options = config, options
            self.logs = self._sdk.loggingsearch.LogSearchClient(config, **options)
        except UsageError:
            raise
        except Exception as error:  # the SDK's own, the file's and the key's
            problem = str(error).partition("\n")[0].partition(", please")[0].rstrip(".")[:200]
            remedy = "Run `oci setup config`, or name yours with -o config and -o profile."
            raise UnreachableError(f"cannot sign in to OCI: {problem}.", remedy=remedy) from None

    def compartment_of(self, log_group: str) -> str:
        import oci.logging

        groups = oci.logging.LoggingManagementClient(self._config, **self._options)
        return str(self.call(groups.get_log_group, log_group).data.compartment_id)

    def _sign_in(self, settings: Mapping[str, str]) -> tuple[dict[str, Any], Any]:
        method, signers = settings.get("auth"), self._sdk.auth.signers
        if method not in (None, *_METHODS):
            raise UsageError(
                f"-o auth is {method!r}.", remedy=f"Give one of: {', '.join(_METHODS)}."
            )
        is_resource = "OCI_RESOURCE_PRINCIPAL_VERSION" in os.environ and "config" not in settings
        if method == "resource_principal" or (method is None and is_resource):
            return {}, signers.get_resource_principals_signer()
        path = settings.get("config") or os.environ.get("OCI_CONFIG_FILE", "~/.oci/config")
        profile = settings.get("profile") or os.environ.get("OCI_CLI_PROFILE", "DEFAULT")
        config = self._sdk.config.from_file(path, profile)
        if method == "session" or (method is None and "security_token_file" in config):
            token = Path(os.path.expanduser(config["security_token_file"])).read_text().strip()
            read_key = self._sdk.signer.load_private_key_from_file
            key = read_key(config["key_file"], config.get("pass_phrase"))
            return {"region": config["region"]}, signers.SecurityTokenSigner(token, key)
        return config, None

    def call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Again after throttling, a 5xx or a lost reply. A create must carry its retry token."""

        def try_once() -> Any:
            try:
                return function(*arguments, **options)
            except self._sdk.exceptions.ServiceError as error:
                raise OciRefusedError(error.status, error.code, error.message) from None
            except (OSError, self._sdk.exceptions.ConnectTimeout) as error:
                raise UnreachableError(f"cannot reach OCI: {type(error).__name__}.") from None

        return retrying.call(try_once, _PAUSES, _may_pass)

    def pages(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Iterator[Any]:
        while True:
            answer = self.call(function, *arguments, **options)
            yield answer.data
            if not answer.next_page:
                return
            options["page"] = answer.next_page
