"""Enforces network policies on the first node, standing in for a network plugin. `cluster up` starts it.

It watches the policies, pods and namespaces, and rewrites the filter table of the lab's own network namespace. Only the
packet that opens a TCP connection is judged, so no connection is tracked, and the data path costs what it did.

As Kubernetes specifies, a pod and its own node may always connect. Two pods of the second node may too, since their
packets never pass the first.
"""

import json
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import IPv4Network

import requests

from . import kube, node
from .kube import Json
from .label_selectors import selects
from .paths import INSIDE

GATHER = 0.05  # seconds, for which changes are collected before the rules are written
KINDS = ("networkpolicies", "pods", "namespaces")
# For each direction: its key in a policy, its peers' key, and the options for the pod's address and for a peer's.
DIRECTIONS = {"Ingress": ("ingress", "from", "-d", "-s"), "Egress": ("egress", "to", "-s", "-d")}


def rules(policies: list[Json], pods: list[Json], namespaces: list[Json]) -> str:
    """The filter table, as iptables-restore reads it."""
    by_namespace: dict[str, list[Json]] = defaultdict(list)
    for pod in filter(_has_own_address, pods):
        by_namespace[pod["metadata"]["namespace"]].append(pod)
    chains: dict[str, list[str]] = {}
    jumps = []
    for direction, (key, peers_key, own, other) in DIRECTIONS.items():
        for policy in (each for each in policies if direction in each["spec"]["policyTypes"]):
            namespace, spec = policy["metadata"]["namespace"], policy["spec"]
            allowed = [
                f"{other} {address} {port}"
                for rule in spec.get(key, [])
                for address in _addresses(rule.get(peers_key), namespace, by_namespace, namespaces)
                for port in _ports(rule.get("ports"))
            ]
            for pod in (each for each in by_namespace[namespace] if selects(spec["podSelector"], each)):
                address = pod["status"]["podIP"]
                if (chain := f"{key}-{address}") not in chains:
                    jumps.append(f"-A policies {own} {address} -j {chain}")
                    chains[chain] = [f"{other} {node.IP}"] if pod["spec"]["nodeName"] == node.NAME else []
                chains[chain] += allowed
    lines = ["*filter", *(f":{chain} - [0:0]" for chain in ("policies", *chains))]
    lines += [f"-A {hook} -p tcp --syn -j policies" for hook in ("INPUT", "FORWARD", "OUTPUT") if chains]
    for chain, matches in chains.items():
        lines += [*(f"-A {chain} {match} -j RETURN" for match in matches), f"-A {chain} -j DROP"]
    return "\n".join([*lines, *jumps, "COMMIT", ""])


def _has_own_address(pod: Json) -> bool:
    status = pod.get("status", {})
    return "podIP" in status and status["phase"] in ("Pending", "Running") and not pod["spec"].get("hostNetwork")


def _addresses(
    peers: list[Json] | None, namespace: str, pods: dict[str, list[Json]], namespaces: list[Json]
) -> Iterator[str]:
    for peer in peers or [{"ipBlock": {"cidr": "0.0.0.0/0"}}]:
        if block := peer.get("ipBlock"):
            yield from _networks(block)
            continue
        names = [namespace]
        if "namespaceSelector" in peer:
            names = [each["metadata"]["name"] for each in namespaces if selects(peer["namespaceSelector"], each)]
        for name in names:
            yield from (pod["status"]["podIP"] for pod in pods[name] if selects(peer.get("podSelector", {}), pod))


def _networks(block: Json) -> list[str]:
    networks = [IPv4Network(block["cidr"], strict=False)] if "." in block["cidr"] else []
    for hole in (IPv4Network(each, strict=False) for each in block.get("except", []) if "." in each):
        kept = (each.address_exclude(hole) if hole.subnet_of(each) else [each] for each in networks)
        networks = [part for parts in kept for part in parts if not part.subnet_of(hole)]
    return list(map(str, networks))


def _ports(ports: list[Json] | None) -> list[str]:
    """A port that is given by its name admits nothing."""
    return [
        f"-p tcp --dport {port.get('port', 1)}:{port.get('endPort', port.get('port', 65535))}"
        for port in ports or [{}]
        if port.get("protocol", "TCP") == "TCP" and not isinstance(port.get("port"), str)
    ]


def _follow(kind: str, known: dict[str, dict[str, Json]], changed: threading.Event) -> None:
    """Keep `known[kind]` true, by UID. It lists afresh whenever the watch ends, as when the API server restarts."""
    while True:
        with suppress(kube.ApiError, requests.RequestException):
            listed = kube.request("GET", kube.path(kind)).json()
            items = known[kind] = {item["metadata"]["uid"]: item for item in listed["items"]}
            changed.set()
            query = {"watch": "true", "resourceVersion": listed["metadata"]["resourceVersion"]}
            with kube.request("GET", kube.path(kind), params=query, stream=True, timeout=None) as events:
                for event in map(json.loads, events.iter_lines(chunk_size=None)):
                    if event["type"] == "ERROR":
                        break
                    uid = event["object"]["metadata"]["uid"]
                    items[uid] = event["object"]
                    if event["type"] == "DELETED":
                        del items[uid]
                    changed.set()
        time.sleep(1)


def main() -> None:
    if not INSIDE:
        sys.exit("This replaces the filter table, so it runs only inside the lab.")
    known: dict[str, dict[str, Json]] = {kind: {} for kind in KINDS}
    changed, written = threading.Event(), rules([], [], [])
    watches = [threading.Thread(target=_follow, args=(kind, known, changed), daemon=True) for kind in KINDS]
    for watch in watches:
        watch.start()
    while all(watch.is_alive() for watch in watches):  # or else it exits, and is started again
        if changed.wait(5):
            time.sleep(GATHER)
            changed.clear()
            if (wanted := rules(*(list(known[kind].values()) for kind in KINDS))) != written:
                subprocess.run(["iptables-restore"], input=wanted, text=True, check=True)
                written = wanted


if __name__ == "__main__":
    main()
