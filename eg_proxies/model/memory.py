"""A kernel's use of memory, as sampled."""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True, slots=True)
class MemorySample:
    pod: str
    used: int  # bytes
    peak: int  # the highest `used` of this pod so far
    at: float = field(compare=False)


def latest_of(pod: str, *samples: MemorySample | None) -> MemorySample | None:
    """The newest of those that are of this pod, with the highest peak of them all. Each replica takes its own."""
    own = [sample for sample in samples if sample and sample.pod == pod]
    return replace(max(own, key=lambda each: each.at), peak=max(each.peak for each in own)) if own else None
