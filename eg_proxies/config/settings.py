"""Every setting, declared once. Its variable, its check and its row in the reference derive from this."""

import json
from functools import partial
from typing import Any

from traitlets import HasTraits

from eg_proxies.config.parsing.durations import duration_label, parse_duration
from eg_proxies.config.parsing.names import parse_annotations, parse_labels, parse_name
from eg_proxies.config.parsing.quantities import cpu_quantity, memory_text, parse_cpu, parse_memory
from eg_proxies.config.parsing.scalars import parse_count, parse_share, parse_switch
from eg_proxies.config.parsing.structures import parse_objects
from eg_proxies.config.traits import Setting, one_of, parse_text
from eg_proxies.model.types import Json


def _time_or_off(seconds: float) -> str:
    return duration_label(seconds) if seconds else "off"


_memory = partial(Setting[Any], "memory", parse_memory, memory_text, None)
_cpu = partial(
    Setting[Any], "CPU", lambda value: parse_cpu(value) / 1000, lambda v: cpu_quantity(round(v * 1000)), None
)
_duration = partial(Setting[Any], "duration", parse_duration, _time_or_off)
_switch = partial(Setting[Any], "switch", parse_switch, json.dumps)
_count = partial(Setting[Any], "count", parse_count, str)
_text = partial(Setting[Any], "text", parse_text, str, None)
_labels = partial(Setting[Any], "mapping", parse_labels, json.dumps, None)


def _choice(*choices: str, help: str) -> Setting[str]:
    return Setting(" or ".join(choices), one_of(*choices), str, choices[0], help)


class Settings(HasTraits):
    """Memory is in bytes, CPU in cores and time in seconds."""

    deletion_timeout: Setting[float] = _duration(
        30, "How long a restart or a DELETE waits for the kubelet to confirm that the old pod is gone."
    )
    on_deletion_timeout: Setting[str] = _choice(
        "fail",
        "force",
        help="""What follows `deletion_timeout`. `fail` starts no second pod. `force` makes the API server
        forget the pod and carries on, though its processes may still run.""",
    )

    memory_request: Setting[int | None] = _memory("Memory reserved for a kernel whose user sets no KERNEL_MEMORY.")
    memory_limit: Setting[int | None] = _memory("The limit of a kernel whose user sets no KERNEL_MEMORY_LIMIT.")
    max_memory_limit: Setting[int | None] = _memory(
        "The most memory that a user may ask for. It is also the limit where no other is set."
    )
    cpu_request: Setting[float | None] = _cpu("CPU reserved for a kernel whose user sets no KERNEL_CPUS.")
    cpu_limit: Setting[float | None] = _cpu("The limit of a kernel whose user sets no KERNEL_CPUS_LIMIT.")
    max_cpu_limit: Setting[float | None] = _cpu(
        "The most CPU that a user may ask for. It is also the limit where no other is set."
    )
    memory_warning: Setting[float] = Setting(
        "share",
        partial(parse_share, when_on=0.9),
        lambda share: f"{share:.0%}" if share else "off",
        0.9,
        "The share of its memory limit at which a Python kernel warns, once, under the running cell.",
    )

    cull_idle_timeout: Setting[float | None] = _duration(
        None, "How long a kernel may sit idle. Unset, it follows the gateway's own culler; `never` exempts it."
    )
    max_cull_idle_timeout: Setting[float | None] = _duration(
        None, "The most that KERNEL_CULL_IDLE_TIMEOUT may ask for. Unset, it is the timeout that would apply."
    )
    cull_connected: Setting[bool] = _switch(False, "Whether a kernel with an open notebook can be culled.")
    cull_busy: Setting[bool] = _switch(False, "Whether a cell that prints nothing for the whole timeout is culled.")
    cull_warning: Setting[float] = _duration(
        300, "How long before a cull the notebook is warned. At most half the timeout is used."
    )
    max_age: Setting[float] = _duration(0, "How long a pod may live, busy or not.")
    idle_action: Setting[str] = _choice(
        "shutdown",
        "suspend",
        help="What a cull does. `suspend` deletes the pod and keeps the kernel for its next cell.",
    )
    suspend_timeout: Setting[float] = _duration(86400, "How long a kernel with no pod is kept.")

    max_pending_launches: Setting[int] = _count(
        64, "How many of the gateway's pods may be pending, deleted ones stuck in a pull included. 0 is no bound."
    )
    max_queued_launches: Setting[int] = _count(256, "How many starts may wait for one of those places. 0 is no bound.")
    breaker_threshold: Setting[int] = _count(
        3, "How many failures in a row, of one image for one reason, make further launches fail at once."
    )
    breaker_cooldown: Setting[float] = _duration(30, "How long after such a failure one trial launch is let through.")

    priority_class: Setting[str | None] = Setting[Any]("text", parse_name, str, None, "The pod's `priorityClassName`.")
    scheduler_name: Setting[str | None] = _text("The pod's `schedulerName`.")
    node_selector: Setting[dict[str, str] | None] = _labels("Added to the pod's `nodeSelector`.")
    tolerations: Setting[list[Json] | None] = Setting[Any](
        "list", parse_objects, json.dumps, None, "Added to the pod's `tolerations`."
    )
    labels: Setting[dict[str, str] | None] = _labels("Added to the pod's labels. Those that find a kernel stay.")
    annotations: Setting[dict[str, str] | None] = Setting[Any](
        "mapping", parse_annotations, json.dumps, None, "Added to the pod's annotations."
    )

    history_path: Setting[str | None] = _text(
        "The history's SQLite file. Unset, it is `eg-proxies/history.sqlite` in Jupyter's data directory."
    )
    history_limit: Setting[int] = _count(10_000, "How many records the history keeps. 0 keeps none.")
    keep_kernels_on_exit: Setting[bool] = _switch(
        False, "With session persistence on, whether a stopping gateway leaves its kernels for the next."
    )
    orphan_grace: Setting[float] = _duration(
        600, "How long pods and namespaces outlive a gateway that is provably gone. `never` keeps them."
    )
    installation: Setting[str | None] = _text(
        "Gateways clean up after those with the same name only. Unset, it is EG_NAMESPACE."
    )
