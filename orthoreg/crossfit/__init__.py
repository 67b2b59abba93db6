"""Folds, fixed effects and the engine that cross-fits a model's nuisances.

dataset, distributed      the rows as blocks, in memory and on Dask
folds                     which rows train which model
categories, safeguard     what those folds could not fit, which is fitted on all rows
checks, cutoff            the data that cannot identify an effect
absorb, contrasts         what is done to the columns before a learner sees them
prepare                   the order of those steps
engine, predictor         out-of-fold predictions, and those for new rows
groups, group_search      the fixed effects and clusters that the formula lacks
dynamics                  an earlier outcome among the regressors
"""
