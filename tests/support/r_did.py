"""Print the numbers of R's did for the cases of `tests/models/test_did_designs.py`.

python tests/support/r_did.py Rscript > tests/models/r_did.json
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from designs import NEVER, panel, survey, with_gaps

YEARS = {"periods": range(1, 7), "dates": (4, 5)}
WAVES = {"periods": (1, 2, 4, 5, 8), "dates": (4, 5)}
# By name, the rows and our options.
CASES = {
    "survey": (lambda: survey(1, 200, 30, **YEARS), {"weights": "w"}),
    "survey, never": (lambda: survey(2, 200, 30, **YEARS), {"control": "never"}),
    "survey, anticipation": (lambda: survey(3, 200, 30, **YEARS), {"anticipation": 1}),
    "anticipation": (lambda: panel(4, 600, 1, **YEARS), {"anticipation": 1}),
    "window": (lambda: panel(5, 600, 1, range(1, 9), (3, 5, 7)), {"weights": "w"}),
    "waves": (lambda: panel(6, 600, 1, **WAVES), {}),
}
SCRIPT = """
a <- commandArgs(TRUE); data <- read.csv(a[1]); panel <- a[2] == "True"
fit <- did::att_gt("y", "year", if (panel) "unit", "first", ~ x1 + x2, data, panel,
  control_group = a[3], anticipation = as.integer(a[4]),
  weightsname = if (a[5] != "None") a[5], clustervars = if (!panel) "unit",
  base_period = "universal", bstrap = FALSE, cband = FALSE)
show <- function(names, att, se)
  cat(sprintf("%s|%.12g|%.8g\\n", names, att, se), sep = "")
show(sprintf("cell[%g, %g]", fit$group, fit$t), fit$att, fit$se)
one <- did::aggte(fit, "simple"); show("law", one$overall.att, one$overall.se)
one <- did::aggte(fit, "dynamic")
show(sprintf("event[%g]", one$egt), one$att.egt, one$se.egt)
one <- did::aggte(fit, "dynamic", balance_e = 2 * (a[6] == "window"), min_e = -2)
show(sprintf("balanced event[%g]", one$egt), one$att.egt, one$se.egt)
"""


def unbalanced():
    """Lose rows, but not so many in a row that a unit's cohort cannot be told."""
    frame = panel(7, 800, 1, range(1, 8), (3, 6))
    return frame[frame.index.isin(with_gaps(frame).index) | frame["year"].isin((4, 7))]


def run(rscript, name, frame, options):
    control = {"never": "nevertreated"}.get(options.get("control"), "notyettreated")
    given = options.get("anticipation", 0), options.get("weights"), name
    with tempfile.TemporaryDirectory() as folder:
        frame.replace({"first": {NEVER: 0}}).to_csv(path := Path(folder) / "rows.csv")
        (script := Path(folder) / "did.R").write_text(SCRIPT)
        command = [rscript, script, path, "survey" not in name, control, *given]
        printed = subprocess.check_output(list(map(str, command)), text=True)
    rows = (line.split("|") for line in printed.splitlines() if "|" in line)
    found = {key: [float(x), float(y)] for key, x, y in rows if y != "NA"}
    return {k: x for k, x in found.items() if name == "window" or "balanced" not in k}


def pairs(rscript):
    """Fit each cell of the unbalanced panel on the units that have both its periods."""
    frame, found = unbalanced(), {}
    for cohort, period in ((3, 1), (3, 3), (3, 5), (3, 7), (6, 2), (6, 6)):
        both = frame[frame["year"].isin((cohort - 1, period))]
        both = both[both.duplicated("unit", keep=False)]
        both = both[both["first"].isin((cohort, NEVER))]
        # As a plain design of two periods, in which the base comes first.
        both = both.assign(year=1 + (both["year"] == period))
        both = both.replace({"first": {cohort: 2}})
        cells = run(rscript, "pair", both, {"control": "never"})
        found[f"cell[{cohort}, {period}]"] = cells["cell[2, 2]"]
    return found


if __name__ == "__main__":
    numbers = {k: run(sys.argv[1], k, draw(), x) for k, (draw, x) in CASES.items()}
    lines = (
        f"{json.dumps(k)}: {json.dumps(x)}"
        for k, x in (numbers | {"gaps": pairs(sys.argv[1])}).items()
    )
    print("{\n" + ",\n".join(lines) + "\n}")
