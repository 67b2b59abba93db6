"""Difference in differences with staggered adoption (Callaway and Sant'Anna 2021).

The panel
  gather       a Dask frame's columns, in memory
  controls     controls with gaps, and those that restate or set adoption
  survey       repeated cross sections, as a panel of their means
  clock        the periods' place in time
  cohorts      periods by units, and each unit's date of adoption
  comparisons  the units that each cell compares

The estimates
  folds        of whole units, with the copies of a unit dealt over them
  regression   least squares on the groups and the controls
  nuisances    the untreated trend and each cohort's propensity
  score        the doubly robust effect and its influence
  counts       the same, for trends that are parallel in proportion
  survey_nuisances, cross_sections
               the nuisances and the score, for a survey's people
  estimates    that score for each comparison in turn
  diagnostics  overlap, and the residuals that the search for groups reads
  aggregates   means of the cells, and the test of pre-trends
  windows      event studies within a window
  drift        intervals that allow trends to drift apart

Their errors
  clusters     a comparison's score by cluster
  sums         the clusters' influence on means of cells, and degrees of freedom
  noise        the variance that few treated clusters borrow from the untreated

The fit
  estimand     one split, in the terms of the shared first stage
  accounting   the rows and units that are left out
  report       the summary's facts, tables and notes
  model        `did`, whose folds are of units
  results      `aggregate`, `test_pretrends` and the plot
"""
