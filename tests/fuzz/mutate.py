"""Mutate a decoded message, or its bytes. Nothing here knows about signatures."""

import base64
import json
from collections import defaultdict
from copy import deepcopy

import msgpack

EDGES = (7, 8, 16, 31, 32, 40, 53, 63, 64)
NUMBERS = (0, 1, 2, -1, 100, 101, -(2**63), *(2**bits - n for bits in EDGES for n in (0, 1)))
TEXTS = (
    *("", " ", "*", "0", "-1", "1.5", "a/b", "%ff", "{}", "none", "9" * 20, "9" * 5000),
    *("\0", "\n", "\x1b[2J", "\x85", "\u2028", "\u202e", "\ufeff", "\ud800", "\U0010ffff"),
    *("\u0663", "\xb2", "e\u0301", "\u0130", "x" * 63, "x" * 257, "\U0001f600" * 256),
)
ODD_VALUES = (
    *(None, True, False, 1.0, 0.5, 1e308, float("inf"), float("nan"), 10**30),
    *(b"", b"\xff", bytes(16), bytes(32), [], [[]], [None], {}, {"": {}}, {1: 1}, {b"kind": 0}),
    *(msgpack.ExtType(1, b"x"), msgpack.Timestamp(2**40)),
)
SYNTAX = (
    *(b"\xc1", b"\xc0", b"\xdd\xff\xff\xff\xff", b"\xdf\xff\xff\xff\xff", b"\xc6\xff\xff\xff\xff"),
    *(b"\xd6\xff", b"\x91" * 3000, b"[" * 3000, b'"\\ud800"', b"1e999", b".", b"=", b" ", b"\0"),
)
FLOOD = 20_000
"""Elements in the longest list or map: enough to show work that grows with them."""


def pack(value):
    return msgpack.packb(value, unicode_errors="surrogatepass", default=lambda _: 2**64 - 1)


def dump(value):
    def text(other):
        return base64.urlsafe_b64encode(other).decode() if isinstance(other, bytes) else "?"

    return json.dumps(value, default=text, skipkeys=True, separators=(",", ":")).encode()


def slots(holder, name=""):
    """Yield each position in a structure, with a name that it shares with other messages."""
    for key in list(holder) if isinstance(holder, dict) else range(min(len(holder), 32)):
        label = str(key) if isinstance(holder, dict) else f"{name}[]"
        yield holder, key, label
        if isinstance(holder[key], dict | list):
            yield from slots(holder[key], label)


class Vocabulary:
    """The values that each field has been seen to hold, and the fields that go together."""

    def __init__(self):
        self._values, self.field_sets = defaultdict(dict), []

    def learn(self, message):
        for holder, key, name in slots([message]):
            self._values[name].setdefault(pack(holder[key]), holder[key])

    def learn_schema(self, schema):
        """Learn the optional fields, enum values and limits, which no sample may use."""
        for holder, key, name in slots([schema]):
            if name == "properties":
                self.field_sets.append(holder[key])
                for field, rule in holder[key].items():
                    for option in rule.get("anyOf", [rule]):
                        for value in _examples(option, schema.get("$defs", {})):
                            self.learn({field: value})

    def values(self, name):
        return list(self._values.get(name, {}).values())

    def names(self):
        return list(self._values)

    def absent_from(self, message):
        fitting = (field_set for field_set in self.field_sets if message.keys() <= field_set.keys())
        return [field for field_set in fitting for field in field_set if field not in message]


def _examples(rule, definitions):
    rule = definitions.get(rule.get("$ref", "").rpartition("/")[2], rule)
    plain = {"boolean": [True, False], "integer": [1], "string": ["x"], "object": [{}]}
    limits = [int(rule[limit]) for limit in ("minimum", "maximum") if limit in rule]
    return rule.get("enum") or [*limits, *plain.get(rule.get("type"), [])]


class Mutator:
    def __init__(self, random, vocabulary):
        self._random, self._vocabulary = random, vocabulary

    def structure(self, message):
        """Return a copy with a few changes. Most keep the type, so that some reach the rules."""
        top, random = [deepcopy(message)], self._random
        weights = {
            self._use_seen_value: 8,
            self._nudge: 6,
            self._grow: 5,
            self._use_odd_value: 3,
            self._remove: 2,
            self._nest: 0.5,
            self._flood: 0.5,
        }
        for change in random.choices(
            list(weights), list(weights.values()), k=random.choice((1, 1, 1, 2, 3))
        ):
            places = list(slots(top))
            if change in (self._grow, self._flood):
                places = [p for p in places if isinstance(p[0][p[1]], dict | list)]
            elif change == self._remove or random.random() < 0.95:
                places = places[1:]
            if places:
                change(*random.choice(places))
            if change in (self._nest, self._flood):
                break  # too deep or too large to walk again
        return top[0]

    def mutate_bytes(self, data):
        random = self._random
        at = random.randrange(len(data) + 1)
        before, after = data[:at], data[at:]
        flipped = bytes(byte ^ 1 << random.randrange(8) for byte in after[:1])
        return random.choice(
            (
                before + flipped + after[1:],
                before + random.randbytes(1) + after[1:],
                before + after[random.randint(1, 8) :],
                before + random.choice(SYNTAX) + after,
                before + data[random.randrange(len(data) + 1) :],
                before,
            )
        )

    def text(self, text):
        random = self._random
        at, odd = random.randrange(len(text) + 1), random.choice(TEXTS)
        return random.choice((odd, text[:at] + odd + text[at:], text + "2", text[:at], text * 2))

    def number(self, number):
        near = (number + 1, number - 1, number * 2, number + 1000)
        return self._random.choice(self._random.choice((near, NUMBERS)))

    def encoded(self, message, encode=pack):
        """Encode a message, with either its structure or its encoding changed."""
        if self._random.random() < 0.12:
            return self.mutate_bytes(encode(message))
        return encode(self.structure(message))

    def _seen(self, name):
        values = self._vocabulary.values(name)
        if not values or self._random.random() < 0.1:
            values = self._vocabulary.values(self._random.choice(self._vocabulary.names()))
        return deepcopy(self._random.choice(values))

    def _odd(self):
        return deepcopy(self._random.choice(self._random.choice((NUMBERS, TEXTS, ODD_VALUES))))

    def _use_seen_value(self, holder, key, name):
        holder[key] = self._seen(name)

    def _use_odd_value(self, holder, key, name):
        holder[key] = self._odd()

    def _remove(self, holder, key, name):
        del holder[key]

    def _nudge(self, holder, key, name):
        match holder[key]:
            case bool(value):
                holder[key] = not value
            case int(value):
                holder[key] = self.number(value)
            case str(value):
                holder[key] = self.text(value)
            case bytes(value):
                holder[key] = self.mutate_bytes(value)
            case list(value):
                self._random.shuffle(value)
            case dict(value) if value:
                old = self._random.choice(list(value))
                value[self.text(str(old))] = value.pop(old)

    def _grow(self, holder, key, name):
        value, random = holder[key], self._random
        if isinstance(value, list):
            again = value and random.random() < 0.3
            added = deepcopy(random.choice(value)) if again else self._seen(f"{name}[]")
            value.insert(random.randrange(len(value) + 1), added)
        elif (absent := self._vocabulary.absent_from(value)) and random.random() < 0.8:
            field = random.choice(absent)
            value[field] = self._seen(field)
        else:
            value[random.choice(self._vocabulary.names())] = self._odd()

    def _nest(self, holder, key, name):
        for _ in range(self._random.choice((1, 2, 300))):
            holder[key] = self._random.choice(([holder[key]], {name: holder[key]}))

    def _flood(self, holder, key, name):
        value, count = holder[key], self._random.choice((33, 256, 257, FLOOD))
        members = list(value.values() if isinstance(value, dict) else value)
        member = self._random.choice(members if members and count < FLOOD else (0, {}))
        if isinstance(value, list):
            holder[key] = [member] * count
        else:
            value.update({f"n{number}": member for number in range(count)})
