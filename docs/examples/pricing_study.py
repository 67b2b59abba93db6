"""A pricing study on scanner data, from elasticities to a LaTeX table.

    python docs/examples/pricing_study.py [sales.csv]

The file has a row per store, week and brand, and the columns store, week, brand,
logmove (the log of units sold), price, feat and deal. Without a file, simulated
data are used: own-price elasticities -3.2, -2.6 and -2.0, and cross-price ones 0.4.
"""

import sys

import numpy as np
import pandas as pd
from statsmodels.iolib.summary2 import summary_col

import orthoreg
from orthoreg.simulation import scanner_data

sales = pd.read_csv(sys.argv[1]) if len(sys.argv) > 1 else scanner_data()
rest = "nuisance(C(brand), feat, deal) + absorb(store, week)"

# Prices are set for the whole chain each week, so errors are clustered by week.
own = orthoreg.plr(
    f"logmove ~ treat(np.log(price)) + {rest}", sales, cluster="week"
).fit()
print(own.summary(title="Own-price elasticity"))

formula = f"logmove ~ treat(np.log(price)):C(brand) + {rest}"
by_brand = orthoreg.plr(formula, sales, cluster="week").fit()
print("\nElasticities by brand, with intervals that hold together")
print(by_brand.summary_frame()[["coef"]].join(by_brand.simultaneous_conf_int()))

# Cross-price effects: one brand's sales on every brand's price.
prices = sales.pivot(index=["store", "week"], columns="brand", values="price")
wide = sales.join(prices, on=["store", "week"])
treatments = ", ".join(f"np.log(Q({brand!r}))" for brand in prices)
formula = f"logmove ~ treat({treatments}) + nuisance(feat, deal) + absorb(store)"
cross = {
    brand: orthoreg.plr(formula, rows, cluster="week").fit()
    for brand, rows in wide.groupby("brand")
}
print("\nCross-price elasticities: a column per brand sold")
print(summary_col(list(cross.values()), model_names=list(cross)))

table = summary_col([own, by_brand], model_names=["Pooled", "By brand"], stars=True)
print("", table.as_latex(), sep="\n")

dearer = sales.assign(price=1.1 * sales["price"])
units = [by_brand.predict(rows, levels=True).mean() for rows in (sales, dearer)]
print("\nMean units sold: {:,.0f} now, {:,.0f} at 10% higher prices".format(*units))
change = by_brand.effect(sales, dearer, average=True)
print("Geometric mean of the rows' relative changes (not that of the total)")
print(np.expm1(change[["effect", "ci_lower", "ci_upper"]]))

print("", own.sensitivity(benchmark=["feat", "deal"]).summary(), sep="\n")
