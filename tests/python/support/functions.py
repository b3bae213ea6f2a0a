"""Score functions whose tables the tests can find, replace and differentiate."""

import torch


class ScoreMod:
    """`rule(score, b, h, p, j, *tables)` as a score function."""

    def __init__(self, rule, *tables):
        self.rule, self.tables = rule, tables

    @classmethod
    def of(cls, function):
        return function if isinstance(function, cls) else cls(function)

    def __call__(self, score, b, h, p, j):
        return self.rule(score, b, h, p, j, *self.tables)

    def with_tables(self, tables):
        return ScoreMod(self.rule, *tables)

    def to(self, dtype):
        return self.with_tables(x.to(dtype) if x.is_floating_point() else x for x in self.tables)

    def of_sequence(self, number):
        """For a call that holds that sequence alone."""
        return ScoreMod(lambda s, b, *rest: self.rule(s, b + number, *rest), *self.tables)

    def on_absolute_values(self, sizes, score, *indices):
        """A value whose slope in `sizes`, and in each table, is the size of the function's.

        That holds while a pair's reads from one table all move its score the same way.
        """
        constants = [score, *(table.detach() for table in self.tables)]

        def varying(n, value):
            first, *tables = [*constants[:n], value, *constants[n + 1 :]]
            return self.rule(first, *indices, *tables)

        def slope(n):
            inputs = constants[n], torch.ones_like(constants[n])
            return torch.autograd.functional.jvp(lambda x: varying(n, x), *inputs)[1].nan_to_num(0)

        total = slope(0).abs() * sizes
        for n, table in enumerate(self.tables, 1):
            if table.is_floating_point():
                total = total + slope(n).sign() * varying(n, table)
        return total
