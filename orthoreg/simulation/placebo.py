"""A law that has no effect, in a panel of states with persistent errors."""

import numpy as np
import pandas as pd
from scipy import signal

from orthoreg import plr
from orthoreg.simulation.study import quiet_fit

_STATES, _YEARS, _PERSISTENCE = 50, 20, 0.8
_FORMULA = "y ~ treat(law) + nuisance(x) + absorb(state, year)"


def panel(seed: int, treated: int) -> pd.DataFrame:
    """Draw states with AR(1) errors, some of which pass a law in one random year."""
    rng = np.random.default_rng(seed)
    state, year = np.divmod(np.arange(_STATES * _YEARS), _YEARS)
    shocks = rng.normal(size=(2, _STATES, _YEARS))
    shocks[..., 0] /= np.sqrt(1 - _PERSISTENCE**2)
    x, error = signal.lfilter([1], [1, -_PERSISTENCE], shocks).reshape(2, -1)
    effects = rng.normal(size=_STATES)[state] + rng.normal(size=_YEARS)[year]
    law = (state < treated) & (year >= rng.integers(5, _YEARS - 4))
    columns = {"state": state, "year": year, "law": 1.0 * law, "x": x}
    return pd.DataFrame(columns).assign(y=effects + x + error)


def trial(seed: int, treated: int, learner: str) -> dict[str, bool]:
    """Test the law at 5% under each covariance."""
    model = plr(_FORMULA, panel(seed, treated), cluster="state")
    found = {}
    for cov_type in ("cluster", "CR3"):
        results = quiet_fit(model, learner=learner, cov_type=cov_type, seed=seed)
        found[f"{cov_type} rejects"] = results.pvalues["law"] < 0.05
        found[f"{cov_type} warns"] = bool(results.warnings)
    return found
