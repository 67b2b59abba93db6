"""Choose a rule from learnt effects, and value it on held-out rows."""

import numbers
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Floats, Ints
from orthoreg.crossfit.folds import is_count
from orthoreg.errors import OrthoregError
from orthoreg.inference.effects import Effects
from orthoreg.inference.score import Score
from orthoreg.learners.shuffle import permute
from orthoreg.notes import Note
from orthoreg.results.targeting import learning, tree
from orthoreg.results.targeting.controls import Controls
from orthoreg.results.targeting.learning import EffectModel
from orthoreg.results.targeting.rows import FitRows
from orthoreg.results.targeting.rule import Rule, ScoreRule, TreeRule
from orthoreg.results.targeting.signals import Choices, solve

_DEEPEST, _COLUMNS, _SEARCHED = 4, 8, 20_000


def choose_rule(
    controls: Controls,
    model: EffectModel,
    rows: FitRows,
    cost: Any,
    budget: Any,
    depth: Any,
) -> Rule:
    """Give the rule of ``policy``."""
    signals = rows.holdout.signals
    if isinstance(signals.choices, str):
        raise OrthoregError(signals.choices)
    a_share = isinstance(budget, numbers.Real) and 0 <= float(budget) <= 1
    if budget is not None and not a_share:
        raise OrthoregError(
            f"budget is the greatest share to treat, from 0 to 1, not {budget!r}."
        )
    if depth is not None and not (is_count(depth) and 1 <= depth <= _DEEPEST):
        raise OrthoregError(f"depth must be from 1 to {_DEEPEST}, not {depth!r}.")
    cost, each = rows.costs(cost)
    chooser = _Chooser(controls, rows, signals.choices, each, cost, budget, depth)
    every = np.arange(len(each))
    net = chooser.net(model, model.pattern(rows.x), every)
    decision = chooser.choose(model, net, every)
    arms = chooser.arms(decision, net, every)
    notes = chooser.shortfalls(model, net, arms)
    if not model.share.any():
        notes.append(Note(_constant(budget, depth)))
    for note in rows.fit.notes:
        if note.kind == "reference":
            text = f"Only the reference is free of cost and budget. {note.text}"
            notes.append(Note(text, warning=bool(each.any() or budget is not None)))
    return Rule(
        controls,
        decision,
        signals.choices.values,
        cost,
        budget,
        depth,
        chooser.value(arms, int(model.level.argmax()) + 1),
        chooser.parts(decision, net, arms),
        rows.fit.names.outcome,
        (*notes, *(note for note in rows.fit.notes if note.warning)),
        rows.fit.nobs,
    )


def _constant(budget: float | None, depth: int | None) -> str:
    text = "The effect was not found to vary, so only the cost tells the rows apart."
    if budget is None:
        return text
    if depth is not None:
        return f"{text} To spend a budget among equals, leave out depth=."
    return f"{text} Among equals, the budget is spent arbitrarily."


@dataclass(frozen=True)
class _Chooser:
    """One call's options, for the model of all rows and for the earlier ones."""

    controls: Controls
    rows: FitRows
    choices: Choices
    costs: Floats
    cost: Any
    budget: float | None
    depth: int | None

    @property
    def weights(self) -> Floats:
        """The rows' weights."""
        return self.rows.holdout.weights

    def net(self, model: EffectModel, pattern: Floats, some: Ints) -> Floats:
        """Give some rows' effects, net of cost."""
        return self.choices.step * model.effects(pattern) - self.costs[some, None]

    def choose(self, model: EffectModel, net: Floats, some: Ints) -> Any:
        """Give the decision that suits some rows, whose `net` effects these are."""
        if self.depth is not None:
            return self._tree(model, net, some)
        x = self.rows.x[some]
        rule = ScoreRule.of(model, self.choices.step, net, x)
        if self.budget is None:
            return rule
        priority = rule.priority(net, x)
        order = np.argsort(-priority)
        beyond = self.weights[some][order].cumsum() > self._most(some)
        least = priority[order][beyond].max(initial=0.0)
        return replace(rule, least=float(least))

    def _most(self, some: Ints) -> float:
        share = 1.0 if self.budget is None else self.budget
        return share * self.weights[some].sum() * (1 + 1e-12)

    def arms(self, decision: Any, net: Floats, some: Ints) -> Ints:
        """Give some rows' arms."""
        if isinstance(decision, ScoreRule):
            return decision.arms(net, self.rows.x[some])
        return tree.arms_of(decision.tree, self._values(decision.factors, some))

    def _values(self, factors: Any, some: Ints) -> Floats:
        """Give a row per factor, and the costs last."""
        return np.vstack(
            [self.rows.values(self.controls, factors, some), self.costs[some]]
        )

    def _tree(self, model: EffectModel, net: Floats, some: Ints) -> TreeRule:
        at = permute(np.arange(min(len(some), _SEARCHED)), len(some), 0)
        columns = self.controls.columns
        importance = learning.importance(model, self.rows.x[some[at]], columns)
        factors = self.controls.factors(list(importance.index[importance > 0]))[
            :_COLUMNS
        ]
        values, net = self._values(factors, some), net[at]
        kinds = [*map(self.controls.kind, factors), "number"]
        search = tree.Search.of(values[:, at], kinds, net.max(axis=1))
        weights, most = self.weights[some], self._most(some)

        def affordable(found: tree.Tree) -> bool:
            return bool(weights @ (tree.arms_of(found, values) > 0) <= most)

        found = search.within(net, weights[at], self.depth or 0, affordable)
        used = sorted(tree.asked(found) - {len(factors)})
        found = tree.renumbered(found, [*used, len(factors)])
        return TreeRule(tuple(factors[j] for j in used), found)

    def shortfalls(self, model: EffectModel, net: Floats, arms: Ints) -> list[Note]:
        """Tell if a budget is left unspent, or a tree gains far less than it could."""
        weights, notes = self.weights / self.weights.sum(), []
        spent, wanted = weights @ (arms > 0), weights @ (net.max(axis=1) > 0)
        if (
            self.budget is not None
            and spent < 0.8 * min(self.budget, wanted) - weights.max()
        ):
            text = (
                f"The rule treats {spent:.0%} of the rows, though the budget allows "
                f"{self.budget:.0%} and more would gain. It cannot part rows that are "
                "alike in all that it reads. Spend the rest on the next best at random."
            )
            notes.append(Note(text, warning=True))
        if self.depth is not None:
            free, every = replace(self, depth=None), np.arange(len(arms))
            others = free.arms(free.choose(model, net, every), net, every)
            gains = np.c_[np.zeros(len(net)), net]
            own, most = (weights @ gains[every, x] for x in (arms, others))
            if own < 0.8 * most:
                text = (
                    f"By the learnt effects, the tree has {own / most:.0%} of the gain "
                    "of a free rule. Raise depth=, or leave it out."
                )
                notes.append(Note(text))
        return notes

    def value(self, arms: Ints, best: int) -> Effects:
        """Value the earlier models' rules, and everyone's treatment, on held-out rows.

        The final rule gives these `arms`, of which one is the `best` on average. Where
        it differs from the earlier ones, the variance of that difference is added.
        """
        holdout, scores = self.rows.holdout, self.choices.gains
        chosen = np.zeros((3, len(arms)), dtype=int)
        for model, learnt, judging, pattern in holdout.stages:
            net = self.net(model, model.pattern(self.rows.x[learnt]), learnt)
            decision = self.choose(model, net, learnt)
            later = self.net(model, pattern, judging)
            chosen[0, judging] = self.arms(decision, later, judging)
            chosen[1, judging] = model.level.argmax() + 1
        chosen[2] = arms
        if (arms == best).all() or not arms.any():  # no row's own outcome chose its arm
            chosen[0] = chosen[2] = chosen[1] * arms.any()
        zeros = np.zeros(len(arms))
        gains = np.array([zeros, *(x.b - self.costs for x in scores)])
        riesz = np.array([zeros, *(x.scale for x in scores)])
        b, scale = (np.take_along_axis(x, chosen, 0) for x in (gains, riesz))
        b[2], scale[2] = b[2] - b[0], scale[2] - scale[0]
        each = [Score(1.0, b[j], holdout.judges[:, None], scale[j]) for j in range(3)]
        found = solve(holdout.sample, each, ["rule", "everyone", "gap"])
        cov = found.cov[:2, :2] + np.diag([np.nan_to_num(found.cov[2, 2]), 0])
        return Effects(
            found.names[:2], found.params[:2], cov, found.df[:2], found.max_df
        )

    def parts(self, decision: Any, net: Floats, arms: Ints) -> pd.DataFrame:
        """Describe a tree's leaves, or else the rows of each arm."""
        if isinstance(decision, TreeRule):
            values = self._values(decision.factors, np.arange(len(arms)))
            found = [
                (
                    decision.words(self.controls, self.cost, path),
                    arm,
                    tree.members(path, values),
                )
                for path, arm in tree.leaves(decision.tree)
            ]
        else:
            found = [("", arm, arms == arm) for arm in np.unique(arms).tolist()]
        table = []
        for words, arm, members in found:
            if (weights := self.weights * members).any():
                means = np.average(net, 0, weights)
                effect = means[arm - 1] if arm else means.max()
                table.append((words, arm, weights.sum() / self.weights.sum(), effect))
        return pd.DataFrame(table, columns=["rows", "arm", "share", "net_effect"])
