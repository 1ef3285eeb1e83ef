"""Stops launching an image that keeps failing for one reason, until a trial launch works."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from eg_proxies.config.settings import KernelSettings
from eg_proxies.launch.failures import ImageFailure
from eg_proxies.model.errors import Failure, Refusal

FORGET_AFTER = 600.0  # counted from the end of the cooldown
_DECIDE_A_PULL = ("KERNEL_NAMESPACE", "KERNEL_SERVICE_ACCOUNT_NAME", "KERNEL_VOLUMES")  # a volume can be an image
_CANNOT_BREAK_A_KERNEL = ("KERNEL_USERNAME", "KERNEL_ID", "KERNEL_LAUNCH_TIMEOUT", "KERNEL_POD_NAME")


@dataclass
class _Circuit:
    refusal: Refusal
    next_trial: float = 0.0
    failures: int = 0
    users: set[str] = field(default_factory=set)
    open: bool = False


class Breaker:
    """Counts failures, and refuses a launch that is bound to meet the same one.

    A failure counts only against launches that would fail the same way.

    A pull depends on the image and on whose credentials are used. An exit may depend on anything that the user sent, so
    it counts against the same variables, and against other users once two have met it.
    """

    def __init__(self, clock: Callable[[], float], on_trip: Callable[[], None]) -> None:
        self._clock = clock
        self._on_trip = on_trip
        self._circuits: dict[Hashable, _Circuit] = {}

    def open_count(self) -> int:
        self._forget_old()
        return sum(circuit.open for circuit in self._circuits.values())

    @contextmanager
    def guard(
        self, image: str, kernelspec: str, user: str, request: Mapping[str, str], settings: KernelSettings
    ) -> Iterator[None]:
        """Refuse the launch inside, or learn from how it ends."""
        inputs = frozenset(item for item in request.items() if item[0] not in _CANNOT_BREAK_A_KERNEL)
        keys: dict[object, Hashable] = {
            Failure.IMAGE: (image, kernelspec, *map(request.get, _DECIDE_A_PULL)),
            Failure.EXIT: (image, kernelspec, hash(inputs)),
        }
        self._forget_old()
        trials = [
            circuit
            for reason, key in keys.items()
            if (circuit := self._circuits.get(key))
            and circuit.open
            and (reason is Failure.IMAGE or user in circuit.users or len(circuit.users) > 1)
        ]
        for circuit in trials:
            wait = circuit.next_trial - self._clock()
            if wait > 0:
                raise Refusal(
                    f"{circuit.refusal}\nThat happened {circuit.failures} times in a row, so this launch was not "
                    f"tried. Try again in {max(1, math.ceil(wait))} s.",
                    503,
                    Failure.BREAKER,
                )
        for circuit in trials:  # a wake may wait minutes for a node, and must not keep all others out meanwhile
            circuit.next_trial = self._clock() + settings.breaker_cooldown
        counted = [(circuit, circuit.failures) for circuit in trials]
        try:
            yield
        except ImageFailure as refusal:
            if settings.breaker_threshold:
                self._count(keys[refusal.reason], refusal, user, settings)
            raise
        else:
            for key in keys.values():
                self._circuits.pop(key, None)
        finally:
            for circuit, failures in counted:
                if circuit.failures == failures:  # the trial has shown nothing, so another may follow at once
                    circuit.next_trial = self._clock()

    def _count(self, key: Hashable, refusal: Refusal, user: str, settings: KernelSettings) -> None:
        circuit = self._circuits.setdefault(key, _Circuit(refusal))
        circuit.next_trial = self._clock() + settings.breaker_cooldown
        circuit.failures += 1
        circuit.users.add(user)
        if circuit.failures >= settings.breaker_threshold and not circuit.open:
            circuit.open = True
            self._on_trip()

    def _forget_old(self) -> None:
        horizon = self._clock() - FORGET_AFTER
        self._circuits = {key: item for key, item in self._circuits.items() if item.next_trial > horizon}
