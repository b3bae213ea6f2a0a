"""Who runs in each kind of timed work, and what judges their answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rapt._cli.bench import dropout
from rapt._cli.bench.check import Expected, Judge
from rapt._cli.bench.check_gradients import ExpectedGradients
from rapt._cli.bench.contender import PLAIN, Contender
from rapt._cli.bench.inputs import Inputs
from rapt._cli.bench.key_weights import ExpectedTotals, KeyWeights
from rapt._cli.bench.lineup import Lineup
from rapt._cli.bench.paged import Paged
from rapt._cli.bench.work import BACKWARD, FORWARD, KEY_WEIGHTS, PAGED, SWEEP, Work


@dataclass(frozen=True)
class Contest:
    """Contenders that must give the same answer."""

    make_judge: Callable[[Inputs], Judge]
    contenders: Sequence[Contender]


def contests_of(work: Work, lineup: Lineup) -> list[Contest]:
    if work in (FORWARD, SWEEP):
        return [Contest(Expected, lineup.contenders)]
    if work is PAGED:
        return [Contest(Expected, [Paged(lineup.rapt), lineup.rapt.variant(name=PLAIN)])]
    if work is KEY_WEIGHTS:
        return [
            Contest(ExpectedTotals, [KeyWeights(lineup.rapt)]),
            Contest(Expected, [lineup.rapt.variant(name=PLAIN)]),
        ]

    from rapt._cli.bench.training import Training

    if work is BACKWARD:
        entrants = [(lineup.rapt, lineup.dtypes), *lineup.backward_peers]
        return [
            Contest(ExpectedGradients, [Training(*each, with_forward=False) for each in entrants])
        ]

    dropping = lineup.rapt.variant(dropout=dropout.PROBABILITY, seed=dropout.SEED)
    plain = lineup.rapt.variant(name=PLAIN)
    return [
        Contest(make_judge, [Training(library, lineup.dtypes, with_forward=True)])
        for make_judge, library in (
            (dropout.ExpectedWithDropout, dropping),
            (ExpectedGradients, plain),
        )
    ]
