"""The figures of learnt effects and of rules."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Bools, Floats
from orthoreg.results.plots import ZERO, plain, subplots


def effects(
    groups: pd.DataFrame,
    gains: pd.DataFrame,
    along: pd.DataFrame,
    averages: Floats,
    outcome: str,
) -> Any:
    """Draw the sorted groups and the gain curve, above the leading columns."""
    columns = list(dict.fromkeys(along.index.get_level_values(0)))
    width = 2 * max(len(columns), 1)
    layout = [["groups"] * (width // 2) + ["gains"] * (width // 2)]
    layout += [[str(j // 2) for j in range(width)]] * bool(columns)
    figure, _ = subplots(figsize=(10, 3.8 * len(layout)))
    figure.clear()
    panels, label = figure.subplot_mosaic(layout), f"Effect on {plain(outcome)}"
    for arm, (name, curve) in enumerate(gains.items()):
        own, colour = groups.iloc[5 * arm : 5 * arm + 5], f"C{arm}"
        places = np.arange(1, 6) + 0.12 * (arm - (gains.shape[1] - 1) / 2)
        half = own["ci_upper"] - own["coef"]
        panels["groups"].errorbar(places, own["coef"], half, fmt="o", color=colour)
        panels["groups"].axhline(averages[arm], color=colour, linestyle=":")
        panels["gains"].plot(curve.index, curve, color=colour, label=plain(name))
        panels["gains"].plot([0, 1], curve.iloc[[0, -1]], ":", color=colour)
        for j, column in enumerate(columns):
            means, axes = along.loc[column], panels[str(j)]
            named = isinstance(means["at"].iloc[0], str)
            at = list(map(plain, means["at"])) if named else means["at"].astype(float)
            axes.plot(at, means[arm], "o" if named else "o-", color=colour)
            axes.set(
                xlabel=plain(column),
                ylabel="" if j else f"Learnt {label[0].lower()}{label[1:]}",
            )
            if named and sum(map(len, at)) > 30:
                axes.tick_params(axis="x", labelrotation=60)
            axes.sharey(panels["0"])
    panels["groups"].set(
        title="Held-out groups, with 95% intervals",
        xlabel="Fifth of the rows, by learnt effect (dotted: the average)",
        ylabel=label,
        xticks=range(1, 6),
    )
    panels["gains"].set(
        title="Held-out gain curve",
        xlabel="Share treated, best first (dotted: at random)",
        ylabel=f"Gain in {plain(outcome)} per row",
    )
    panels["gains"].legend()
    return figure


def rule(parts: pd.DataFrame, treated: Bools, value: pd.DataFrame, outcome: str) -> Any:
    """Draw the net effect in each part of the rows, beside the held-out gains."""
    size = (10, max(3, 1 + 0.6 * len(parts)))
    figure, (left, right) = subplots(1, 2, figsize=size, width_ratios=[3, 2])
    arms = parts.get("arm", parts.index)
    names = [
        f"{textwrap.fill(name, 40) if 'arm' in parts else ''}\n{share:.0%} get {arm}"
        for name, arm, share in zip(parts.index, arms, parts["share"], strict=True)
    ]
    colours = np.where(treated, "C0", "0.7")
    left.barh(range(len(parts)), parts["net_effect"], color=colours)
    left.set_yticks(range(len(parts)), [plain(x.strip()) for x in names])
    left.set(title="Learnt effect, net of cost", xlabel=plain(outcome))
    half = value["ci_upper"] - value["gain"]
    right.errorbar(value["gain"], list(value.index), xerr=half, fmt="o")
    right.set(title="Held-out gain, 95% intervals", ylim=(-0.5, 1.5))
    right.set_xlabel(f"{plain(outcome)} per row, net of cost")
    for axes in (left, right):
        axes.axvline(0, **ZERO)
        axes.invert_yaxis()
    return figure
