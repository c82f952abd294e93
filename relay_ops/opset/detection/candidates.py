"""A queue of scored boxes inside a kernel. Suppression mostly stops early, so a heap beats sorting them all."""

from __future__ import annotations

from collections.abc import Sequence

from opsetc.relay_ops.core.sorting import key_type, sort_key
from opsetc.relay_ops.kernel import Code, Expr, Tensor, lift
from opsetc.relay_ops.kernel.tensor import Int


class Candidates:
    """The positions of the `scores` above `threshold`: the highest first, and of equal ones the earliest."""

    def __init__(self, code: Code, scores: Tensor, threshold: Expr) -> None:
        self._code = code
        self._is_packed = key_type(scores.dtype) == "int32"  # a key and a position then share one word
        self._words = [code.scratch([scores.size + 1], "int64") for _ in range(1 if self._is_packed else 2)]
        self.count = code.variable(0)
        for position in code.loop(scores.size):
            with code.when(scores[position] > threshold):
                self._store(self.count, self._entry(scores[position], position))
                self.count.set(self.count + 1)
        parents = code.let(self.count >> 1)
        for i in code.loop(parents):
            self._sink(parents - 1 - i, self._load(parents - 1 - i))

    def best(self) -> Expr:
        return self._code.let(self._words[-1][0] & 0xFFFFFFFF)

    def drop_best(self) -> None:
        self.count.set(self.count - 1)
        self._sink(0, self._load(self.count))

    def rescore_best(self, score: Expr) -> None:
        self._sink(0, self._entry(score, self.best()))

    def _entry(self, score: Expr, position: Int) -> list[Expr]:
        key = sort_key(self._code.let(score), descending=True).astype("int64")
        return [self._code.let(word) for word in ([key << 32 | position] if self._is_packed else [key, lift(position)])]

    def _load(self, slot: Int) -> list[Expr]:
        return [self._code.let(words[slot]) for words in self._words]

    def _store(self, slot: Int, entry: Sequence[Expr]) -> None:
        for words, word in zip(self._words, entry):
            words[slot] = word

    def _precedes(self, a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
        return a[0] < b[0] if self._is_packed else (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))

    def _sink(self, start: Int, entry: Sequence[Expr]) -> None:
        code = self._code
        slot = code.variable(start)
        with code.repeat_while(slot * 2 + 1 < self.count):
            left = code.let(slot * 2 + 1)
            goes_right = self._precedes(self._load(left + 1), self._load(left)) & (left + 1 < self.count)
            child = code.let(left + goes_right.astype("int64"))
            better = self._load(child)
            with code.when(self._precedes(entry, better)):
                code.break_loop()
            self._store(slot, better)
            slot.set(child)
        self._store(slot, entry)
