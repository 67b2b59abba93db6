"""Streams with the parts that the other frozen files lack."""

from sklearn.linear_model import SGDRegressor

from orthoreg import OrthoSGD

LOG = "np.log(units) ~ treat(np.log(price))"


def cases(rows):
    # A long tail and a jump bring in every kind of feature.
    formula = "np.log(units) ~ treat(I(price + 3 * (w > 0.3) * x))"
    yield (
        "stream_tails",
        OrthoSGD(f"{formula} + nuisance(np.exp(6 * x * w), x, w)").fit(rows(600)),
    )
    model = OrthoSGD(f"{LOG} + nuisance(x)", learner=SGDRegressor())
    yield "stream_learner", model.fit(rows(600))
    # It holds a batch for the next basis, and has met a late level.
    data = rows(18_500)
    data.loc[9000::7, "brand"] = "late"
    model = OrthoSGD(f"{LOG} + nuisance(x, brand)", cluster=["store", "day"])
    yield "stream_window", model.partial_fit(data)
