"""Runs in a kernel: makes a seeded random graph of objects, and describes one so that two can be compared."""

import collections
import dataclasses
import datetime
import decimal
import random
import types


class Plain:
    default = 0


class Slim:
    __slots__ = ("a", "b")


@dataclasses.dataclass(eq=False)
class Record:
    a: object = None
    b: object = None


class Custom:
    def __getstate__(self):
        return {"inner": self.a}

    def __setstate__(self, state):
        self.a = state["inner"]


class Listed(list):
    pass


@dataclasses.dataclass(frozen=True)
class Key:
    a: object


Pair = collections.namedtuple("Pair", "a b")
ATOMS = (type(None), bool, int, float, str, bytes, datetime.datetime, decimal.Decimal)


def make_graph(seed):
    """Return variables by name. Most objects have one holder, as in real data, and some have many or hold an owner."""
    rng, known, budget = random.Random(seed), [], [0]
    sharing, ties = rng.choice([0, 0.01, 0.2]), rng.choice([0, 0, 3, 300])

    def atom():
        number = rng.randrange(-9, 10**6)
        text = rng.choice(["", "é", "\ud800", "x" * 300]) + str(number)
        time = datetime.datetime.fromtimestamp(number + 9, rng.choice([None, datetime.timezone.utc]))
        return rng.choice([None, True, number % 9, number, number / 7, text, b"%d" % number, time, decimal.Decimal(1)])

    def with_attributes(made, items, names):
        for name, item in zip(names, items, strict=False):
            setattr(made, name, item)
        return made

    def keyed(items):
        return ((rng.choice([n, f"k{n}", (n, "t"), Key(n)]), item) for n, item in enumerate(items))

    def with_removals(items):
        made = {(f"s{n}", n) for n in range(len(items) + 3)}
        made.pop()
        return made

    small = [
        lambda items: with_attributes(Plain(), items, rng.choice(["ab", "ab", "ab", "a", ["default", "b"]])),
        lambda items: with_attributes(Slim(), items, rng.choice(["ab", "ab", "b"])),
        lambda items: with_attributes(Custom(), items, "a"),
        lambda items: with_attributes(types.SimpleNamespace(), items, "ab"),
        lambda items: Record(*items),
        lambda items: Pair(*items),
        lambda items: dict(zip("ab", items, strict=True)),
        lambda items: bytearray(b"ab"),
    ]
    large = [
        *(list, list, tuple, Listed),
        lambda items: collections.deque(items, len(items) + 1),
        lambda items: dict(keyed(items)),
        lambda items: collections.OrderedDict(keyed(items)),
        lambda items: collections.Counter(dict(keyed(items))),
        lambda items: collections.defaultdict(rng.choice([list, Plain]), keyed(items)),
        lambda items: {f"s{n}" for n in range(len(items) + 9)} - {"s1"},
        with_removals,
    ]

    def value(depth, make=None):
        budget[0] -= 1
        if known and rng.random() < sharing:
            return rng.choice(known)
        if make is atom or depth <= 0 or budget[0] < 0 or (not make and rng.random() < 0.3):
            made = atom()
        elif (make := make or rng.choice(small + large)) in small:
            made = make([value(depth - 1), value(depth - 1)])
        else:
            alike, size = rng.choice([None, atom, *small, list]), rng.choice([0, 1, 3, 3, 70, 600, 5000])
            made = make([value(depth - 1, alike) for _ in range(size if size < budget[0] else 2)])
        if rng.random() < max(sharing, 0.02):
            known.append(made)
        return made

    variables = {}
    for number in range(rng.randrange(1, 8)):
        budget[0] = rng.choice([20, 3000, 20000])
        variables[f"v{number}"] = made = value(rng.randrange(1, 6), rng.choice(large))
        known.append(made)
        if type(made) is list and rng.random() < 0.5:
            variables[f"half{number}"] = rng.sample(made, len(made) // 2)
        if type(made) is list and ties and rng.random() < 0.5:
            for each in made:
                if type(each) in (Plain, Slim, Record):
                    each.b = rng.choice([made, rng.choice(made)])
    for _ in range(ties):
        holder, other = rng.choice(known), rng.choice(known)
        if type(holder) is list:
            holder.append(other)
        elif type(holder) in (Plain, Record, Slim):
            holder.b = other
    return variables


def describe(variables):
    """Every object's type and contents, with a number for its identity, unless a copy of it would do as well."""
    numbers, objects, lines = {}, [], []

    def name(value):
        if isinstance(value, ATOMS) and not (type(value) is str and len(value) >= 300):
            return ascii(value)
        if numbers.setdefault(id(value), len(objects)) == len(objects):
            objects.append(value)
        return f"#{numbers[id(value)]}"

    lines += (f"{key} = {name(value)}" for key, value in sorted(variables.items()))
    for value in objects:
        if isinstance(value, (str, bytearray, set, type)):
            parts = [ascii(value)]
        elif isinstance(value, dict):
            parts = [f"{name(key)}: {name(item)}" for key, item in value.items()]
        elif isinstance(value, (list, tuple, collections.deque)):
            parts = list(map(name, value))
        else:
            names = [each for each in "ab" if hasattr(value, each)] if type(value) is Slim else sorted(vars(value))
            parts = [f"{each}={name(getattr(value, each))}" for each in names]
        extras = [name(getattr(value, each, None)) for each in ("maxlen", "default_factory")]
        lines.append(f"{type(value).__name__} {extras} {' '.join(parts)}")
    return lines
