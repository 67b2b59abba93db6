"""Folds, fixed effects and the engine that cross-fits a model's nuisances.

dataset, distributed            the rows as blocks, in memory and on Dask
folds                           which rows train which model
categories, cells, safeguard    where those folds would do harm, and the remedies
absorb, contrasts, checks       what is done to the columns before a learner sees them
prepare                         the order of those steps
engine, predictor               out-of-fold predictions, and those for new rows
"""
