"""A pricing study of a whole catalogue: fit, shrink, try new prices, and plot.

    python docs/examples/pricing_study.py [sales.csv]

The file has a row per product and week, and the columns sku, category, week, units,
price and promo. Without a file, 500 products are simulated.
"""

import sys

import numpy as np
import pandas as pd

import orthoreg
from orthoreg.simulation import catalogue_data

sales = pd.read_csv(sys.argv[1]) if len(sys.argv) > 1 else catalogue_data()

# An elasticity for each product. Poisson keeps the weeks in which it sold nothing.
formula = "units ~ treat(np.log(price)):C(sku) + nuisance(promo) + absorb(sku, week)"
res = orthoreg.plr(formula, sales, family="poisson").fit()
print(res.summary())

# One product's estimate is noisy, so borrow from the rest of its category.
elasticities = res.shrink(by="category")
print(elasticities.sort_values("shrunk").dropna().round(2))

# What would a 5% rise have done to the last quarter's units and revenue?
quarter = sales[sales["week"].isin(np.unique(sales["week"])[-13:])]
dearer = quarter.assign(price=1.05 * quarter["price"])
print(res.scenario(quarter, dearer, by="category", price="price").round(3))

orthoreg.plot_coefficients(elasticities).savefig("elasticities.png")
