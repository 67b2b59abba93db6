"""The search for groups of rows that the formula does not declare.

It finds                                         It does
a treatment that is set for whole groups         clusters by them, also in the folds
a control's groups that share u or e             absorbs them, as confounders
cells of several, or of a unit and a calendar    absorbs them, if they confound
a control whose slope differs by absorbed level  absorbs those slopes
other groups, or pairs of them, that share both  clusters by them

Here u is the treatment's residual, and e = v − θu the structural one.

candidates     the columns and labels that could name groups
anova          the test that the rows of a group share their residuals
movers         the same for groups that absorbed levels mostly keep to
residuals      that test for each candidate, on the residuals of one fit
confounder     what it takes for a group to be absorbed
cells, slopes  the crossings and the slopes that confound
confounding    what to absorb first
dependence     what to cluster by
search         the order of those steps, and their effect on the rows and the options
"""
