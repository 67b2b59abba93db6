"""The cluster jackknife, CR3 (MacKinnon, Nielsen and Webb 2023).

For a linear moment, leaving cluster g out moves θ by −(I − H_g)⁻¹ ψ_g, where ψ_g
sums its rows' influence and H_g their slopes in θ. The learners are not refitted.
"""

import numpy as np

from orthoreg._typing import Floats
from orthoreg.errors import OrthoregError
from orthoreg.inference.conditions import Conditions
from orthoreg.inference.sample import Sample

_MAX_CELLS = 20_000_000  # clusters × k × k


def jackknife(
    sample: Sample, conditions: Conditions, params: Floats, bread: Floats
) -> Floats:
    """Give the corrected sum of squares of the leave-one-cluster-out changes in θ."""
    k, (count,) = len(params), sample.covariance.n_clusters
    instead = 'Use cov_type="cluster".'
    if conditions.linear() is None:
        raise OrthoregError(
            f'cov_type="CR3" needs a moment that is linear in the effects. {instead}'
        )
    if count * k * k > _MAX_CELLS:
        raise OrthoregError(
            f'{k:,} effects and {count:,} clusters are too many for "CR3". {instead}'
        )
    lost = conditions.cluster_losses(sample)
    influence = lost(params) @ bread.T / sample.weight
    # In units of each effect's own size, so that the rank does not depend on units.
    unit = np.hypot(params, np.linalg.norm(influence, axis=0))
    unit[unit == 0] = 1.0
    moved = [lost(params + h) @ bread.T / sample.weight for h in np.diag(unit)]
    leverage = np.stack([(influence - each) / unit for each in moved], axis=2)
    # An effect that one cluster alone identifies is left to `check_errors`.
    left, values, right = np.linalg.svd(np.eye(k) - leverage)
    values[values < 1e-9] = np.inf
    along = np.einsum("gji,gj->gi", left, influence / unit) / values
    changes = np.einsum("gij,gi->gj", right, along) * unit
    return sample.covariance.correction * changes.T @ changes
