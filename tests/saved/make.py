"""Write the files of the current saved format, and what they must give when opened.

Run it once for each new format. The files of a released format are never rewritten.
"""

import dataclasses
import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import orthoreg
from orthoreg import saved
from orthoreg.moments import Stein


def rows(count):
    """Make rows without a random generator, so that every version makes the same."""
    x, u, e = (np.sin(k * np.arange(count) ** 1.5) for k in (1.0, 2.3, 3.7))
    frame = pd.DataFrame({"x": x, "z": u, "price": 3 + x + np.exp(u)})
    frame["store"] = [f"s{i % 40}" for i in range(count)]
    frame["brand"] = [["own", "rival", "import"][i % 3] for i in range(count)]
    frame["units"] = np.exp(-1.5 * np.log(frame.price) + x**2 + e / 4)
    return frame


def fields():
    """Give the field names of every record that is saved field by field."""
    return {
        name: [field.name for field in dataclasses.fields(cls) if field.init]
        for name, cls in sorted(saved.RECORDS.items())
        if dataclasses.is_dataclass(cls)
    }


def numbers(results):
    """Give the estimates, their errors and some predictions."""
    return [*results.params, *results.bse, *results.predict(rows(240)[:3])]


def main():
    folder = Path(__file__).parent / f"format-{saved.FORMAT_VERSION}"
    folder.mkdir()
    data, outcome = rows(240), "np.log(units) ~ treat(np.log(price))"
    controls = "nuisance(bs(x, df=4), C(brand))"
    panel = orthoreg.plr(
        f"{outcome} + {controls} + absorb(store)", data, cluster="store"
    )
    instrumented = orthoreg.plr(f"{outcome} + instrument(z) + {controls}", data)
    stream = orthoreg.OrthoSGD("units ~ treat(price) + nuisance(x)", loss="poisson")
    fits = {
        "panel": panel.fit(moment=Stein(by="brand")),
        "without_rows": instrumented.fit(),
        "stream_results": stream.fit(rows(600)),
    }
    expected = {"fields": fields(), "results": {}, "checkpoints": {}}
    for name, results in fits.items():
        results.save(folder / f"{name}.pickle", remove_data=name == "without_rows")
        expected["results"][name] = numbers(results)
    for name, count in {"warming": 600, "running": 4200}.items():
        stream.fit([rows(count)])
        stream.save(folder / f"{name}.pickle")
        expected["checkpoints"][name] = numbers(stream.partial_fit(rows(900)).results())
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore", category=orthoreg.OrthoregWarning):
        main()
