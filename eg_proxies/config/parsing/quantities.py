"""Memory and CPU as people type them, and as Kubernetes wants them."""

import math
import re
from decimal import Decimal

from eg_proxies.config.parsing.scalars import NUMBER, OFF, tidy

MIB = 2**20
LEAST_SIZE = 2**16
LEAST_MEMORY = 16 * MIB
MAX_MEMORY = 2**60
MAX_MILLICORES = 10**9
_MEMORY_RANGE = f"the range of {LEAST_MEMORY // MIB} MiB to {MAX_MEMORY // 2**50} PiB"
_CPU_RANGE = f"the range of 1m to {MAX_MILLICORES // 1000} cores"

_BINARY = {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40, "Pi": 2**50}
_DECIMAL = {"k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12, "P": 10**15}
_SUFFIXES = _BINARY | _DECIMAL
_TYPED_UNITS = {"": 1, "b": 1, "bytes": 1} | {
    suffix.lower() + tail: size
    for suffix, size in (_SUFFIXES | {"Ei": 2**60, "E": 10**18}).items()
    for tail in ("", "b")
}
_CPU_UNITS = {"m": 1, "millicores": 1} | dict.fromkeys(("", "core", "cores", "cpu", "cpus", "vcpu", "vcpus"), 1000)


def _scaled(value: object, units: dict[str, int]) -> Decimal | None:
    match = re.fullmatch(rf"((?:-(?!\+))?{NUMBER})\s*([a-z]*)", tidy(value))
    return Decimal(match[1]) * units[match[2]] if match and match[2] in units else None


def parse_memory(value: object) -> int:
    """Bytes. `512m` is megabytes here, though Kubernetes would read half a byte."""
    size = _scaled(value, _TYPED_UNITS)
    if size is None:
        raise ValueError("is not an amount of memory. Write it like 512Mi or 4Gi")
    if size < LEAST_MEMORY:
        raise ValueError(
            f"is under 16 MiB (a bare number is bytes), so outside {_MEMORY_RANGE}. Write it like 512Mi or 4Gi"
        )
    if size > MAX_MEMORY:
        raise ValueError(f"is outside {_MEMORY_RANGE}. Write it like 512Mi or 4Gi")
    return math.ceil(size)


def parse_cpu(value: object) -> int:
    """Millicores."""
    size = _scaled(value, _CPU_UNITS)
    if size is None:
        raise ValueError("is not an amount of CPU. Write it like 500m or 2")
    if not 1 <= size <= MAX_MILLICORES:
        raise ValueError(f"is outside {_CPU_RANGE}. Write it like 500m or 2")
    return math.ceil(size)


def parse_size(value: object) -> int:
    """Bytes, spelled as memory is, with 0 for "off"."""
    size = 0 if tidy(value) in OFF else _scaled(value, _TYPED_UNITS)
    if size is None or (size != 0 and size < LEAST_SIZE):
        raise ValueError("is not a size of 64Ki or more (a bare number is bytes). Write it like 64Mi, or off")
    return math.ceil(size)


def memory_quantity(size: int) -> str:
    """The shortest exact Kubernetes spelling."""
    exact = [f"{size // unit}{suffix}" for suffix, unit in _SUFFIXES.items() if size % unit == 0]
    return min([*exact, str(size)], key=len)


def memory_text(size: int) -> str:
    """For a person to read: 1.2Gi is no whole number of bytes, so its exact spelling has ten digits."""
    exact = memory_quantity(size)
    if len(exact) <= len("1536Mi"):
        return exact
    rounded = [(f"{size / unit:.3f}".rstrip("0").rstrip("."), suffix) for suffix, unit in _BINARY.items()]
    same = [number + suffix for number, suffix in rounded if math.ceil(Decimal(number) * _BINARY[suffix]) == size]
    return min([exact, *same], key=len)


def cpu_quantity(millicores: int) -> str:
    return f"{millicores}m" if millicores % 1000 else str(millicores // 1000)


def memory_label(size: int) -> str:
    """For a display name: 2 GiB, 1.5 GiB, 300 MiB, 4 GB."""
    if size > 2**30 and size % 2**28 == 0:
        return f"{size / 2**30:g} GiB"
    return re.sub(r"([0-9.]+)(.*)", r"\1 \2B", memory_text(size))
