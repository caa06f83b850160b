"""Asks the server whether we may do all that a job needs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from paceline.backends.base import Finding
from paceline.backends.kubernetes.api import Api
from paceline.backends.kubernetes.kinds import Manifest

_OWNED = ("create", "patch", "delete", "deletecollection")
_NEEDED = {
    **dict.fromkeys(("secrets", "services"), _OWNED),
    "pods": ("list", "deletecollection"),
    "pods/log": ("get",),
}
_USEFUL = {"pods/exec": ("get", "create"), "events": ("list",)}
_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
_REMEDY = "Ask for the Role in docs/kubernetes.md, or choose another -o namespace."


def finding(api: Api, requests: Sequence[Manifest]) -> Finding:
    """`requests`: the main object comes first."""

    def lacking(group: str, wanted: Mapping[str, tuple[str, ...]]) -> list[str]:
        refused = {
            name: [verb for verb in verbs if not _may(api, verb, group, name)]
            for name, verbs in wanted.items()
        }
        return [f"{', '.join(verbs)} {name}" for name, verbs in refused.items() if verbs]

    def lacking_for(manifest: Manifest, *verbs: str) -> list[str]:
        group = manifest["apiVersion"].partition("/")[0]
        return lacking(group, {f"{manifest['kind'].lower()}s": verbs})

    missing = lacking_for(requests[0], "create", "patch", "get", "delete") + lacking("", _NEEDED)
    for manifest in requests:
        if manifest["kind"] == "PodGroup":
            missing += lacking_for(manifest, "create", "patch", "delete")
    place = f"in the namespace {api.namespace}"
    if missing:
        return Finding("problem", "rights", f"{place}, you may not: {'; '.join(missing)}", _REMEDY)
    if missing := lacking("", _USEFUL):
        detail = f"{place}, you may not: {'; '.join(missing)}. Stacks and some causes need that"
        return Finding("warning", "rights", detail, _REMEDY)
    return Finding("ok", "rights", f"all that a job needs, {place}")


def _may(api: Api, verb: str, group: str, name: str) -> bool:
    resource, _, subresource = name.partition("/")
    what = {"group": group, "resource": resource, "subresource": subresource, "verb": verb}
    question = {"spec": {"resourceAttributes": {**what, "namespace": api.namespace}}}
    return bool(api.post(_REVIEWS, question)["status"]["allowed"])
