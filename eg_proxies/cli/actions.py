"""`eg-proxies suspend` and `eg-proxies stop`: list the kernels, ask, and then act on each."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Annotated

import typer

from eg_proxies.cli.client import AdminToken, Client, GatewayError, Token, Url
from eg_proxies.cli.kernels import IdleFor, InState, Kernelspec, Node, User, given, idle_cell, matching, none_found
from eg_proxies.cli.terminal import print_table, say
from eg_proxies.model.errors import Refusal, quoted
from eg_proxies.model.types import Json
from eg_proxies.runtime.selection import KernelFilter, read_message
from eg_proxies.sessions.record import PODLESS

AT_ONCE = 4  # since every save passes through the gateway
SKIPPED, FAILED = "skipped", "failed"

Ids = Annotated[list[str] | None, typer.Argument(metavar="[KERNEL_ID]...", help="The kernels. Filters narrow them.")]
Message = Annotated[str, typer.Option("--message", metavar="TEXT", help="What their users read in the notebook.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only list them.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
Force = Annotated[bool, typer.Option("--force", help="Interrupt running cells, and go on at a loss.")]


@dataclass(frozen=True)
class _Request:
    action: str
    done: str  # its past participle
    ids: list[str]
    filters: dict[str, str]
    message: str
    force: bool = False


def suspend(
    ids: Ids = None,
    user: User = None,
    kernelspec: Kernelspec = None,
    state: InState = None,
    idle_for: IdleFor = None,
    node: Node = None,
    message: Message = "",
    force: Force = False,
    dry_run: DryRun = False,
    yes: Yes = False,
    url: Url = None,
    token: Token = "",
    admin_token: AdminToken = "",
) -> None:
    """Save kernels' variables and delete their pods. Each kernel wakes at its next cell."""
    filters = given(user=user, kernelspec=kernelspec, state=state, idle_for=idle_for, node=node)
    request = _Request("suspend", "suspended", ids or [], filters, read_message(message), force)
    _run(request, Client(url, token, admin_token), dry_run=dry_run, yes=yes)


def stop(
    ids: Ids = None,
    user: User = None,
    kernelspec: Kernelspec = None,
    state: InState = None,
    idle_for: IdleFor = None,
    node: Node = None,
    message: Message = "",
    dry_run: DryRun = False,
    yes: Yes = False,
    url: Url = None,
    token: Token = "",
    admin_token: AdminToken = "",
) -> None:
    """Shut kernels down for good, busy or not. Their variables are lost."""
    filters = given(user=user, kernelspec=kernelspec, state=state, idle_for=idle_for, node=node)
    request = _Request("stop", "stopped", ids or [], filters, read_message(message))
    _run(request, Client(url, token, admin_token), dry_run=dry_run, yes=yes)


def _run(request: _Request, client: Client, *, dry_run: bool, yes: bool) -> None:
    if found := _select(request, client):
        _confirm_and_act(request, client, found, dry_run=dry_run, yes=yes)
    if client.is_incomplete and not request.ids:
        raise Refusal("Other replicas' kernels may match too. Run this again once the session store works.")


def _confirm_and_act(request: _Request, client: Client, found: list[Json], *, dry_run: bool, yes: bool) -> None:
    plans = {kernel["id"]: _plan(request, kernel) for kernel in found}
    columns = "user", "kernelspec", "id", "node", "state"
    print_table(
        ("USER", "KERNELSPEC", "KERNEL", "NODE", "STATE", "IDLE", "PLAN"),
        ([*(kernel[key] for key in columns), idle_cell(kernel), plans[kernel["id"]]] for kernel in found),
    )
    chosen = [kernel for kernel in found if not plans[kernel["id"]].startswith("skip")]
    how_many = f"{len(chosen)} kernel{'' if len(chosen) == 1 else 's'}"
    if dry_run:
        say(f"This is a dry run. It would {request.action} {how_many}.")
        return
    if chosen and not yes and not _is_confirmed(f"{request.action.capitalize()} {how_many}?"):
        raise Refusal("Nothing was changed. To go on without the question, give --yes.")
    outcomes = _act(request, client, chosen) + Counter({SKIPPED: len(found) - len(chosen)})
    say(", ".join(f"{outcomes[outcome]} {outcome}" for outcome in (request.done, SKIPPED, FAILED)) + ".")
    if outcomes[FAILED]:
        raise typer.Exit(1)


def _select(request: _Request, client: Client) -> list[Json]:
    if not (request.ids or request.filters):
        raise Refusal(f"Say which kernels to {request.action}: give their ids, or a filter such as --user or --node.")
    wanted, ids = KernelFilter.read(request.filters), {each.strip().lower() for each in request.ids}
    everything = client.rows("kernels", {"admin": "true"})
    if unknown := sorted(ids - {kernel["id"].lower() for kernel in everything}):
        what = f"There is no managed kernel {', '.join(map(quoted, unknown))}"
        raise Refusal(f"{what}, so nothing was changed. `eg-proxies kernels` lists the ids.")
    found = [kernel for kernel in matching(wanted, everything) if not ids or kernel["id"].lower() in ids]
    if not found:
        say(none_found(request.filters, everything))
    return sorted(found, key=lambda kernel: (kernel["user"], kernel["id"]))


def _plan(request: _Request, kernel: Json) -> str:
    if request.action == "stop":
        return "stop, and lose its variables"
    if kernel["state"] in PODLESS:
        return "skip: it has no pod already"
    if kernel["busy"] and not request.force:
        return "skip: it is busy (see --force)"
    saves = kernel.get("saves_variables")  # which not every session says
    if saves is False and not request.force:
        return "skip: it cannot save its variables (see --force)"
    variables = "" if saves is None else f", and {'save' if saves else 'LOSE'} its variables"
    return f"{'interrupt, ' if kernel['busy'] else ''}suspend{variables}"


def _is_confirmed(question: str) -> bool:
    try:
        return typer.confirm(question)
    except typer.Abort:  # there is no terminal to ask
        say()
        return False


def _act(request: _Request, client: Client, chosen: list[Json]) -> Counter[str]:
    """The filters go along, so that a kernel which was used or has moved since the question is left alone."""
    query = request.filters | {"message": request.message, "force": str(request.force)}

    def act_on(kernel: Json) -> tuple[str, str]:
        try:
            reply = client.object(f"kernels/{kernel['id']}/{request.action}", query, "detail", "POST")
            return request.done, reply["detail"]
        except GatewayError as error:
            return SKIPPED if error.status in (409, 410) else FAILED, error.complaint
        except Refusal as refusal:
            return FAILED, str(refusal)

    outcomes: Counter[str] = Counter()
    threads = ThreadPoolExecutor(AT_ONCE)
    try:
        calls = {threads.submit(act_on, kernel): kernel for kernel in chosen}
        for number, call in enumerate(as_completed(calls), 1):
            (outcome, detail), kernel = call.result(), calls[call]
            outcomes[outcome] += 1
            say(f"[{number}/{len(chosen)}] {outcome} {kernel['id']} ({kernel['user']}). {detail}".rstrip())
    finally:
        threads.shutdown(cancel_futures=True)  # after Ctrl-C, no further kernel is touched
    return outcomes
