"""Average effects of a treatment with a few arms: the interactive regression model.

score     the doubly robust equations
arms      the treatment's columns as arms, and the modifiers as a basis
estimand  the nuisances, the score's rows, and the estimand in words
blocks    the same within absorbed groups
mean      each arm's mean for new rows
overlap   the table, the warning, balance and the plot
model     `irm`
results   the propensities and their diagnostics
"""
