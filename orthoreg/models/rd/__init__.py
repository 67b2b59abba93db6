"""Regression discontinuity: the jump in an outcome where a cutoff decides a treatment.

sides    which rows lie on which side, and whether that decides the treatment
local    the local polynomials, which are rdrobust's
controls those that restate the running variable, or jump
adjust   a cross-fitted function of the controls, to subtract
model    `rd`, and its fit
results  the plot
"""
