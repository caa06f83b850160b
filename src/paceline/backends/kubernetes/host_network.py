"""Pods with `hostNetwork`, which have their machine's name, name server and ports. Pure."""

from __future__ import annotations

import zlib

from paceline.agent.platforms import FIRST_POD_VARIABLE, POD_VARIABLE
from paceline.backends.kubernetes.kinds import JobKind, Manifest, Shape

# Below the workers' ports, the node ports and those that the kernel hands out.
_PORTS = range(12000, 20000)


def adapt(pod: Manifest, kind: JobKind, shape: Shape) -> None:
    """`pod` has the user's patch."""
    if not pod["spec"].get("hostNetwork"):
        return
    pod["spec"].setdefault("dnsPolicy", "ClusterFirstWithHostNet")
    container = pod["spec"]["containers"][0]
    port = _PORTS[zlib.crc32(shape.name.encode()) % len(_PORTS)]
    env = container.setdefault("env", [])
    env.append({"name": POD_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}})
    if kind.name == "Job":
        env.append({"name": FIRST_POD_VARIABLE, "value": f"{shape.name}-0.{shape.name}:{port}"})
        if shape.least == shape.most:
            return  # only the first pod listens
    # An operator gives the pods the port of this name. In a range every pod listens on it, to take
    # over, and the scheduler keeps pods that declare one port on different machines.
    name, ports = f"{kind.name.lower()}-port", container.setdefault("ports", [])
    if all(other.get("name") != name for other in ports):
        ports.append({"name": name, "containerPort": port})
