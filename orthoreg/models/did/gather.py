"""Bring the columns that `did` reads from a Dask frame into memory.

A cell compares each unit with its own past, so `did` works on arrays of periods by
units. Those hold every row's outcome, and no sum over partitions is smaller.
"""

from typing import Any

import pandas as pd
from patsy import EvalEnvironment

from orthoreg.crossfit.distributed.source import check_columns_named
from orthoreg.crossfit.distributed.tasks import unsupported
from orthoreg.formula.build import resolve
from orthoreg.formula.columns import sort_order
from orthoreg.formula.diagnose import no_such_column
from orthoreg.models.did.controls import option_columns


def gather(
    formula: str, data: Any, env: EvalEnvironment, options: dict[str, Any]
) -> pd.DataFrame:
    """Compute the columns that the formula and the `options` name, in one pass."""
    named = "subset", "cluster", "weights", "freq_weights"
    check_columns_named(*(options[key] for key in named))
    empty = pd.DataFrame(columns=data.columns, index=pd.Index([], name=data.index.name))
    bound = resolve(formula, empty, env, panel=options["panel"])
    read = [bound.lags.get(name, (name,))[0] for name in bound.variables]
    wanted = {*read, *option_columns(options)}
    for name in (x for x in wanted if x not in data.columns and ":" not in str(x)):
        raise no_such_column(name, empty)
    # The formula is read again, and names columns that it subtracts.
    wanted |= {name for name in data.columns if str(name) in formula}
    data = data[[name for name in data.columns.unique() if name in wanted]]
    frame = data.compute()
    # Categories that Dask does not know would come in the order of the partitions.
    for name in frame.select_dtypes("category"):
        if not data[name].cat.known:
            labels = frame[name].cat.categories
            frame[name] = frame[name].cat.reorder_categories(labels[sort_order(labels)])
    return frame


def check_options(folds: Any, groups: Any) -> None:
    """Refuse options of ``fit`` that read more of the Dask frame than was gathered."""
    if isinstance(folds, str) or pd.api.types.is_list_like(folds):
        raise unsupported("folds= as labels", "Give a count or a splitter.")
    if groups is not None:
        raise unsupported('cov_kwds["groups"]', "Pass cluster= to the model.")
