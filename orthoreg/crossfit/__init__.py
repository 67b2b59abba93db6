"""Folds, fixed effects and the engine that cross-fits a model's nuisances.

dataset, memory, distributed    the rows, as blocks, in memory or on Dask
folds, holdout                  which rows train which model, and what that can harm
absorb, contrasts, checks       what is done to the columns before a learner sees them
engine, predictor               out-of-fold predictions, and those for new rows
"""
