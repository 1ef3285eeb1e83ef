"""Who is asking, and what they may do. Every request to the gateway is decided here.

`identify` turns a request's tokens into a `Caller`, and `decide` says whether that caller may take an action.

| The gateway has  | A client is | Its username          | It may use              | A listing shows       |
|------------------|-------------|-----------------------|-------------------------|-----------------------|
| user_signing_key | USER        | comes from its token  | its own kernels         | its own kernels       |
| trust_clients    | TRUSTED     | is believed           | any kernel, by its id   | all, if `list_kernels` |
| neither          | UNPROVEN    | is only a label       | any kernel, by its id   | nothing               |

The holder of the admin token may do everything. Where nothing proves a name, a kernel's id is its only secret.
"""

import hmac
from dataclasses import dataclass
from enum import Enum, auto

from eg_proxies.config.precedence import Settings, variable
from eg_proxies.config.tokens import ADMIN_TOKEN, SIGNING_KEY, user_of
from eg_proxies.model.errors import Failure, Refusal

PROVE_NAMES = (
    f"An operator can give each user a token, with {SIGNING_KEY}. If the gateway serves one person, "
    f"or a front end that has checked its users, set {variable('trust_clients')}=true."
)
_GET_A_TOKEN = (
    "Under JupyterHub, stop and start your server. Otherwise ask an operator for the output of "
    "`eg-proxies token USER`, and send it as the gateway's token, such as in JUPYTER_GATEWAY_AUTH_TOKEN."
)
_OWN_TOKEN = (
    "This gateway needs a token for each user, in place of the shared one and KERNEL_USER_SIGNATURE. "
    'The step is "Give each user a token" in the security page of eg-proxies.'
)

NO_SUCH_KERNEL = Refusal("It does not exist.", 404)


class Role(Enum):
    ADMIN = auto()
    USER = auto()
    TRUSTED = auto()
    UNPROVEN = auto()
    SCRAPER = auto()  # it has only the gateway's shared token, where users have their own
    STRANGER = auto()  # it has no token that is good here


class Action(Enum):
    NOTHING = auto()  # the route tells nothing and changes nothing, as for a CORS preflight
    READ_METRICS = auto()
    ENTER = auto()  # read the kernelspecs or the version, or start a kernel
    USE = auto()  # anything with one kernel or session
    LIST = auto()  # ask for a listing, whose rows are then each subject to SEE
    SEE = auto()  # learn of a kernel without knowing its id
    SEE_ALL = auto()  # read totals over all users
    OPERATE = auto()  # suspend and stop


@dataclass(frozen=True)
class Caller:
    role: Role
    name: str = ""  # a USER's
    lists: bool = True  # whether EG's `list_kernels` lets a TRUSTED caller list
    why_not_admin: str = ""
    why_no_entry: Refusal | None = None  # for a SCRAPER or a STRANGER


@dataclass(frozen=True)
class Access:
    """What one gateway asks of its callers."""

    settings: Settings
    shared_token: str  # EG's `auth_token`
    lists_kernels: bool  # EG's `list_kernels`

    def identify(self, token: str, admin_token: str = "") -> Caller:
        """`token` is the request's gateway token, and `admin_token` is from the header that only the admin sends."""
        access, why_not_admin = self.settings.access, self._why_not_admin(admin_token or token)
        is_shared = bool(self.shared_token) and _same(token, self.shared_token)

        def caller(role: Role, name: str = "", why: str = "", status: int = 401) -> Caller:
            refusal = Refusal(why, status, Failure.REFUSED) if why else None
            return Caller(role, name, self.lists_kernels, why_not_admin, refusal)

        if not why_not_admin:
            return caller(Role.ADMIN)
        if self.settings.problem:  # the setting that cannot be read may be the key
            return caller(Role.STRANGER, why=self.settings.problem, status=503)
        if not access.user_signing_key:
            if self.shared_token and not is_shared:
                return caller(Role.STRANGER, why=f"The gateway's token is {'wrong' if token else 'missing'}.")
            return caller(Role.TRUSTED if access.trust_clients else Role.UNPROVEN)
        if is_shared or not token:
            return caller(Role.SCRAPER if token else Role.STRANGER, why=f"{_OWN_TOKEN} {_GET_A_TOKEN}")
        try:
            return caller(Role.USER, user_of(token, access.user_signing_key))
        except ValueError as error:
            step = "" if token.count(".") == 2 else f" {_OWN_TOKEN}"
            return caller(Role.STRANGER, why=f"The token {error}.{step} {_GET_A_TOKEN}")

    def _why_not_admin(self, given: str) -> str:
        wanted = self.settings.access.admin_token
        if not wanted:
            return f"The gateway has no admin_token. Set {ADMIN_TOKEN} there, and restart it."
        if wanted == self.shared_token:
            return f"The gateway's admin_token is its auth token, which every user holds. Give {ADMIN_TOKEN} its own."
        if not _same(given, wanted):
            return f"The admin token is wrong or missing. Give it with --admin-token or {ADMIN_TOKEN}."
        return ""


def decide(caller: Caller, action: Action | None, owner: str | None = None) -> Refusal | None:
    """Why the caller may not take this action, or None if it may.

    `action` is None for a route that declares none. `owner` is the user of the kernel that is used or seen, or None if
    no such kernel exists. Another's kernel gets the same 404 as that one.
    """
    role = caller.role
    if action is None:
        return _forbidden("eg-proxies does not know who may use this route, so it serves nobody.")
    if action is Action.NOTHING or role is Role.ADMIN or (action, role) == (Action.READ_METRICS, Role.SCRAPER):
        return None
    if caller.why_no_entry:
        return caller.why_no_entry
    if action is Action.OPERATE:
        return _forbidden(caller.why_not_admin)
    if role is Role.USER:
        if action is Action.SEE_ALL:
            return _forbidden(f"This covers all users, so it needs the admin token. {caller.why_not_admin}")
        return NO_SUCH_KERNEL if action in (Action.USE, Action.SEE) and owner != caller.name else None
    if action in (Action.LIST, Action.SEE, Action.SEE_ALL):
        if role is Role.UNPROVEN:
            why = "Kernels are not listed, because this gateway cannot tell its users apart."
            return _forbidden(f"{why} {PROVE_NAMES} The admin token lists them all. {caller.why_not_admin}")
        if not caller.lists:
            why = "Listing kernels is off (EG_LIST_KERNELS), so this needs the admin token."
            return _forbidden(f"{why} {caller.why_not_admin}")
    return None


def believes_names(settings: Settings) -> bool:
    return bool(settings.access.user_signing_key or settings.access.trust_clients)


def _forbidden(why: str) -> Refusal:
    return Refusal(why, 403, Failure.REFUSED)


def _same(given: str, wanted: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), wanted.encode(errors="replace"))
