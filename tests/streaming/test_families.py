"""The families and losses, against statsmodels."""

import numpy as np
import pytest
import statsmodels.api as sm

from orthoreg import DataError, OrthoregError
from orthoreg.learners.families import check_outcome, read_family
from orthoreg.streaming.losses import LOSSES


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_a_loss_has_its_glms_score_and_hessian(loss):
    x, y = np.linspace(-3, 3, 9), np.arange(9) % 2
    glm = sm.GLM(y, x, family=loss.family)
    np.testing.assert_allclose(loss.derivative(y, x), -glm.score_factor([1], scale=1))
    np.testing.assert_allclose(loss.curvature(y, x), glm.hessian_factor([1], scale=1))
    assert np.isfinite(loss.curvature(y[:2], np.array([-1e4, 1e4]))).all()


def test_a_family_is_a_name_in_any_case_or_an_instance():
    gamma = sm.families.Gamma(sm.families.links.Log())
    assert isinstance(read_family(gamma).link, sm.families.links.Log)
    assert isinstance(read_family("POISSON"), sm.families.Poisson)
    for value in "logit", sm.families.Poisson, None:
        with pytest.raises(OrthoregError, match='"gaussian", "poisson", "binomial"'):
            read_family(value)


@pytest.mark.parametrize(
    ("family", "good", "bad"),
    [
        (sm.families.Binomial(), 0.3, 2),
        (sm.families.Poisson(), 0, -1),
        (sm.families.Gamma(sm.families.links.Log()), 0.1, 0),
    ],
)
def test_an_outcome_outside_the_familys_range_is_refused(family, good, bad):
    check_outcome(family, np.array([1, good]), "units")
    with pytest.raises(DataError, match=f"units has 1 other value, such as {bad}"):
        check_outcome(family, np.array([1, good, bad]), "units")
