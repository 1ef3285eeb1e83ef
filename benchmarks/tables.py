"""Results as Markdown tables of medians, each row judged against its target."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

from .sites import OURS, SIDES, STOCK

Figures = dict[str, float]  # what one round measured on one side, by row
Samples = Mapping[str, Sequence[float]]  # one row's rounds, by side


@dataclass(frozen=True)
class Target:
    words: str
    met: Callable[[Samples], bool]


def at_most(limit: float) -> Target:
    """A promise, so it must hold in every round."""
    return Target(f"≤ {limit:g}", lambda samples: max(samples[OURS]) <= limit)


def median_at_most(limit: float) -> Target:
    """For a ratio of two noisy measurements."""
    return Target(f"≤ {limit:g}", lambda samples: median(samples[OURS]) <= limit)


def exactly(count: float) -> Target:
    return Target(f"{count:g}", lambda samples: set(samples[OURS]) == {count})


def share_of_stock(limit: float) -> Target:
    return Target(f"ratio ≤ {limit:.2g}", lambda samples: median(samples[OURS]) <= limit * median(samples[STOCK]))


@dataclass
class Table:
    title: str
    sides: Sequence[str] = SIDES
    notes: list[str] = field(default_factory=list)
    missed: list[str] = field(default_factory=list)
    _rows: list[list[str]] = field(default_factory=list)

    def add(self, name: str, samples: Samples, target: Target | None = None) -> None:
        both = samples.get(STOCK) and samples.get(OURS) and median(samples[STOCK]) > 0
        ratio = f"{median(samples[OURS]) / median(samples[STOCK]):.2f}" if both else ""
        verdict = ""
        if target:
            met = bool(samples.get(OURS)) and target.met(samples)
            verdict = f"{target.words}: {'met' if met else 'MISSED'}"
            if not met:
                self.missed.append(name)
        self._rows.append([name, *(_summary(samples.get(side, ())) for side in self.sides), ratio, verdict])

    def add_rounds(
        self, rounds: Mapping[str, Sequence[Figures]], targets: Mapping[str, Target], prefix: str = ""
    ) -> None:
        """One row for each figure. A target whose figure was never measured counts as missed."""
        names = [name for each in rounds.values() for figures in each for name in figures]
        for name in dict.fromkeys([*names, *targets]):
            samples = {side: [figures[name] for figures in each if name in figures] for side, each in rounds.items()}
            self.add(prefix + name, samples, targets.get(name))

    def __str__(self) -> str:
        columns = zip(["", *self.sides, "ours ÷ stock", "target"], *self._rows, strict=True)
        grid = markdown(list(zip(*(column for column in columns if any(column[1:])), strict=True)))
        return "\n\n".join([f"### {self.title}", grid, *self.notes])


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the head."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in ruled)


def _summary(values: Sequence[float]) -> str:
    if not values:
        return ""
    low, middle, high = map(_number, (min(values), median(values), max(values)))
    return middle if low == high else f"{middle} ({low} to {high})"


def _number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}" if abs(value) >= 1 else f"{round(value, 3):g}"
