"""The nonlinear features of a stream that was saved in format 1 or 2.

Its sums and coefficients belong to these features, and its rows are gone. Nor can the
default learner's terms express a wave in a sum of steps. So such a stream keeps them
until its basis next grows, and its saved results keep them for good.
"""

import numpy as np

from orthoreg._typing import Floats

_FAR = 1e15  # its square is finite in single precision
_CLIP = 10.0  # standard deviations


def steps_and_waves(z: Floats, saved: dict[str, np.ndarray]) -> Floats:
    """Give the steps, products and waves of standardised controls, one to a row.

    A step is tanh((z_j − knot) / width). A product has up to three factors among z
    and the steps. A wave is cos(frequency′v + phase), with v = warp·(z, steps).
    """
    z = z.clip(-_FAR, _FAR).astype(np.float32)
    shifted = z[saved["stepped"]] - saved["knots"][:, None]
    steps = np.tanh(shifted / saved["widths"][:, None])
    ones = np.ones((1, z.shape[1]), np.float32)
    factors = np.vstack([z.clip(-_CLIP, _CLIP), steps, ones])
    first, second, third = factors[saved["products"]]
    angles = saved["frequencies"] @ (saved["warp"] @ factors[:-1])
    waves = np.cos(angles + saved["phases"][:, None])
    return np.vstack([steps, first * second * third, waves])
