"""What one launch may have left behind. The launch fills it in as it goes, and the cleaner removes all of it."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from eg_proxies.launch.script import Script

Claim = tuple[str, str, str]  # a volume or its claim: the resource, the name and the UID


@dataclass(eq=False, slots=True)
class Footprint:
    pod_name: str
    may_have_pods: bool = False
    application: str = ""  # the name of its SparkApplication
    has_companions: bool = False  # a Secret, ConfigMap or Service from a site's template
    claims: list[Claim] = field(default_factory=list)  # made by a first start, and removed only if that fails
    script: Script | None = None
    creates: set["asyncio.Future[Any]"] = field(default_factory=set)  # in flight, and past calling back
    create_unconfirmed: bool = False  # one got no reply, so its object may still appear
    leave_admission: Callable[[], None] = lambda: None  # gives up its place among the pending pods
