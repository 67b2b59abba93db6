"""What the summary says of any cross-fitted model, beside its effects."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from orthoreg._typing import Floats
from orthoreg.crossfit.engine import FittedNuisance
from orthoreg.crossfit.prepare import Prepared
from orthoreg.formula import Encoder
from orthoreg.models.estimand import Estimand, Repeat, Solution
from orthoreg.notes import Note, listing
from orthoreg.results.fit import Column, column_of
from orthoreg.results.sections import Section


def header(
    estimand: Estimand, prepared: Prepared, solution: Solution, used: Repeat
) -> tuple[Column, Column]:
    """Give the left and the right of the summary's first table."""
    template, encoder, sample = prepared.data.template, estimand.encoder, used.sample
    left = {
        "Model": estimand.label or type(estimand).__name__,
        "Moment": solution.name,
        "Learner": prepared.options.label,
        "Covariance Type": sample.covariance.label,
        "Weights": sample.names.weights,
        "Absorbed": with_reasons(template.names.absorbed, encoder.names.absorbed),
        "Clustered By": _clustered_by(encoder, prepared),
    }
    right = {
        "Rows Dropped (missing)": template.n_missing,
        "No. Controls": len(sample.names.controls),
        "Folds": used.fit.split.description,
        "Repeats": len(solution.each),
        "No. Clusters": ", ".join(map(str, sample.covariance.n_clusters)),
    }
    return column_of(left), column_of(right)


def _clustered_by(encoder: Encoder, prepared: Prepared) -> str:
    options, ways = prepared.options.covariance, prepared.data.template.clusters
    names = [way.name for way in ways if options.kind == "cluster"]
    asked = names if options.groups is not None else list(map(str, encoder.clusters))
    panel = [":".join(map(str, encoder.panel.unit))] if encoder.panel else []
    return with_reasons(names, asked, panel)


def with_reasons(
    names: Sequence[str], asked: Sequence[str], panel: Sequence[str] = ()
) -> str:
    """List what was absorbed or clustered by, and why."""
    found: dict[str, list[str]] = {}
    for name in names:
        why = "from panel=" if name in panel else "see notes"
        found.setdefault("as asked" if name in asked else why, []).append(name)
    return "; ".join(f"{', '.join(some)} ({why})" for why, some in found.items())


def sampling_notes(estimand: Estimand, prepared: Prepared) -> list[Note]:
    """Say how clusters and weights were read, where they could be read otherwise."""
    texts, options = [], prepared.options
    if options.clustered and options.covariance.kind != "cluster":
        ways = listing([way.name for way in prepared.data.template.clusters])
        texts.append(
            f"With cov_type={options.covariance.kind!r}, the clusters ({ways}) shape "
            "only the folds. The standard errors take rows to be independent."
        )
    if (weights := estimand.encoder.weights) is not None:
        texts.append(
            f"The weights ({weights}) are analytic: each row counts as one "
            "observation. For rows collapsed to counts, use freq_weights=."
        )
    return [Note(text) for text in texts]


def first_stage_table(fitted: Mapping[str, FittedNuisance]) -> pd.DataFrame:
    """Give each target's learner and its out-of-fold error."""
    tables = [one.table for one in fitted.values()]
    if not tables:  # as in a difference in differences without controls
        return pd.DataFrame(columns=["learner", "r2", "rmse"])
    table = pd.concat(tables)
    if table.index.is_unique:
        return table
    return table[~table.index.duplicated()]  # a treatment may be its own instrument


def between_splits(each: Floats, effects: Sequence[str]) -> Section | None:
    """Tabulate the estimates of the repeats, of which `each` has a row apiece."""
    if len(each) == 1:
        return None
    spread = {"min": each.min(0), "max": each.max(0), "std": each.std(0, ddof=1)}
    spread["std"] *= spread["std"] > 1e-11 * np.abs(each[0])  # or else it is rounding
    title = f"Estimates over {len(each)} splits" if len(effects) <= 10 else ""
    return Section(pd.DataFrame(spread, list(effects)), title, {"std": "std dev"})
