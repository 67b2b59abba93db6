"""The member that results gain if their score can tell each row's effect."""

from typing import Any

from orthoreg.results.base import EffectResults
from orthoreg.results.fit import Detail
from orthoreg.results.targeting import build
from orthoreg.results.targeting.heterogeneity import Heterogeneity
from orthoreg.results.targeting.signals import Signals, partially_linear


class VaryingResults(EffectResults):
    """Results whose effect may vary with the controls."""

    def _signals(self, detail: Detail) -> Signals:
        return partially_linear(self._fit, detail)

    def heterogeneity(self, over: Any = None) -> Heterogeneity:
        """Learn how the effect varies with the controls.

        It uses the default learner, whichever the fit had, and the fit's weights,
        clusters and seed. Where it finds no variation, the effect is a constant.

        Parameters
        ----------
        over : str or list of str, optional
            The columns that the effect may vary along; by default all the controls.
            The fit still adjusts for the others, and the effect averages over them.

        Returns
        -------
        Heterogeneity
            With each row's effect, a test, sorted groups, and rules for whom to treat.
        """
        build.check(self._fit, self._detail, getattr(self.model, "_source", None))
        detail = self._need_detail("heterogeneity")
        signals = self._signals(detail)
        return build.learn_effects(self._fit, detail, self.model, signals, over)
