"""What the gateway says in a notebook: words for a person, and a code for programs and tests."""

from dataclasses import dataclass
from enum import Enum


class Code(str, Enum):
    """What a notice is about. Its message's metadata carries it, so the values are public."""

    # What has become of a pod, and of the variables in it
    STATE_LOST = "state_lost"  # some or all of them are gone
    STATE_KEPT = "state_kept"  # all that any save could hold is saved, or is back
    STATE_LEFT_OVER = "state_left_over"  # a restore has left something out, which is still saved
    START_FAILED = "start_failed"
    RESTARTED = "restarted"
    RESTART_REFUSED = "restart_refused"  # the kernel is as it was, since its files could not be stored
    FILES_LOST = "files_lost"  # at a restart, or before one
    SHUT_DOWN = "shut_down"
    INTERRUPTING = "interrupting"
    # Lines that are rewritten in place
    IDLE_WARNING = "idle_warning"
    ASLEEP = "asleep"
    KEPT_AWAKE = "kept_awake"
    WAITING = "waiting"
    SAVING = "saving"
    RESTORING = "restoring"
    UNREACHABLE = "unreachable"
    DEAD_WIDGET = "dead_widget"
    # Why a cell did not run
    INTERRUPTED = "interrupted"
    NOT_SENT = "not_sent"
    GATEWAY_RESTARTING = "gateway_restarting"
    OUTCOME_UNKNOWN = "outcome_unknown"
    # Answers to %kernel
    STATUS = "status"
    COMMAND_REFUSED = "command_refused"
    IDLE_TIMEOUT_SET = "idle_timeout_set"
    LIMIT_SET = "limit_set"
    LIMIT_WAITS = "limit_waits"
    RESTORED = "restored"
    # While a cell runs
    MEMORY_WARNING = "memory_warning"
    HOME_FULL = "home_full"
    HOME_REPLACED = "home_replaced"
    HOME_UNWRITABLE = "home_unwritable"
    OUTPUT_TOO_LARGE = "output_too_large"
    OUTPUT_DROPPED = "output_dropped"  # by the gateway
    OUTPUT_LOST = "output_lost"  # before it reached the gateway


@dataclass(frozen=True, slots=True)
class Notice:
    code: Code
    text: str
    error: str = ""  # the name of a red error. Without one it is a line of text.
    needs_operator: bool = False  # it sends its reader to one, so the operator's `help_message` follows it
