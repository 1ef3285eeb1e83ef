"""`eg-proxies kernels`, and the filters that `suspend` and `stop` share with it."""

from collections.abc import Mapping
from typing import Annotated

import typer

from eg_proxies.cli.client import AdminToken, Client, Token, Url
from eg_proxies.cli.terminal import AsJson, did_you_mean, memory_cell, print_json, print_table, say, time_cell
from eg_proxies.messaging.variable_notices import size_label
from eg_proxies.model.types import Json
from eg_proxies.runtime.selection import STATES, KernelFilter, near_names

User = Annotated[str | None, typer.Option("--user", metavar="USER", help="Only this KERNEL_USERNAME's kernels.")]
Kernelspec = Annotated[str | None, typer.Option("--kernelspec", metavar="NAME", help="Only those of this kernelspec.")]
InState = Annotated[str | None, typer.Option("--state", metavar="STATE", help=f"Only {', '.join(STATES)}.")]
IdleFor = Annotated[
    str | None, typer.Option("--idle-for", metavar="DURATION", help="Only those idle for at least this long.")
]
Node = Annotated[str | None, typer.Option("--node", metavar="NODE", help="Only those whose pod is on this node.")]


def kernels(
    user: User = None,
    kernelspec: Kernelspec = None,
    state: InState = None,
    idle_for: IdleFor = None,
    node: Node = None,
    url: Url = None,
    token: Token = "",
    admin_token: AdminToken = "",
    as_json: AsJson = False,
) -> None:
    """Show a gateway's managed kernels, with the memory that each uses and the time left to it."""
    filters = given(user=user, kernelspec=kernelspec, state=state, idle_for=idle_for, node=node)
    wanted = KernelFilter.read(filters)
    everything = Client(url, token, admin_token).rows("kernels", {})
    found = matching(wanted, everything) if filters else everything
    if as_json:
        print_json(found)
    elif found:
        header = ("USER", "KERNELSPEC", "KERNEL", "POD", "STATE", "LIMIT", "REQUEST", "MEMORY", "PEAK", "NODE", "IDLE")
        print_table((*header, "TIME LEFT", "REASON"), sorted(map(_row, found)))
    else:
        say(none_found(filters, everything))


def given(**filters: str | None) -> dict[str, str]:
    return {name: text for name, text in filters.items() if text is not None}


def matching(wanted: KernelFilter, everything: list[Json]) -> list[Json]:
    if wanted.node and (unplaced := sum(row["state"] == "running" and not row["node"] for row in everything)):
        why = "Their sessions name none, and this replica has not loaded them. Ask the other replicas too"
        say(f"Warning: the node of {unplaced} of the kernels is not known. {why}.", err=True)
    return list(filter(wanted.matches, everything))


def none_found(filters: Mapping[str, str], everything: list[Json]) -> str:
    if not everything:
        return "No managed kernels."
    hints = ""
    for name in ("user", "kernelspec"):  # and not the node, which may be empty beside others with names like its own
        if name in filters and filters[name] not in (names := {row[name] for row in everything}):
            hints += did_you_mean(f"--{name}", near_names(filters[name], names))
    return f"No managed kernel matches, of {len(everything)}.{hints}"


def idle_cell(kernel: Json) -> str:
    return "busy" if kernel["busy"] else time_cell(kernel["idle"])


def _row(kernel: Json) -> list[str]:
    used, limit, saved = kernel["memory_used"], kernel["limit"], kernel["saved_bytes"]
    share = f" ({used / limit:.0%})" if used and limit else ""
    return [
        *(kernel[key] or "" for key in ("user", "kernelspec", "id", "pod", "state")),
        memory_cell(limit),
        memory_cell(kernel["request"]),
        f"{size_label(saved)} saved" if saved and used is None else memory_cell(used) + share,
        memory_cell(kernel["memory_peak"]),
        kernel["node"] or "",
        idle_cell(kernel),
        time_cell(kernel["time_left"]),
        kernel["reason"] or (f"Not culled: {kernel['kept_by']}." if kernel["kept_by"] else ""),
    ]
