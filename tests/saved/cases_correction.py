"""Fits with a surface and corrected scores, which format 3 was the first to hold."""

import numpy as np

import orthoreg


def cases(rows):
    data = rows(400)
    u, e = (np.sin(k * np.arange(400) ** 1.5) for k in (5.1, 7.7))
    waves = np.sin(5 * np.hypot(data.x, data.z - 0.3))
    data = data.assign(price=waves + u, treated=waves / 2 + u > 0)
    controls = "nuisance(x, z)"
    data["y"] = data.price + 2 * waves + e
    yield "surface", orthoreg.plr(f"y ~ treat(price) + {controls}", data).fit()
    data["y"] = data.treated + 2 * waves + e
    yield "balanced_arms", orthoreg.irm(f"y ~ treat(treated) + {controls}", data).fit()
