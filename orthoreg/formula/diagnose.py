"""Signs of a misread table in names, labels and numbers, and their remedies."""

import datetime
import difflib
import html
import keyword
import numbers
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from orthoreg._typing import Floats, Ints
from orthoreg.errors import DataError, FormulaError
from orthoreg.notes import Note, listing

_SAMPLE = 2_000  # labels looked at, to tell what a text column holds
_FEW = 15  # up to this many labels such as "64 oz" are taken for categories
_UNIT = r"(?:[$€£¥₹¢%‰]|[A-Z]{1,2}\$|USD|EUR|GBP|CHF|JPY|CAD|AUD|SEK|kr\.?|zł|Rs\.?)"
_NUMBER = re.compile(
    rf"['=\"]*[-+−–(<>]?\s*{_UNIT}?\s*[-+−–(]?"
    r"(?:\d[\d.,'’_\s]*|[.,]\d+|inf)(?:[eE][-+]?\d+)?"
    rf"\s*(?:{_UNIT}|[kKM])?\s*[-)*\"]?"
)
_MEASURE = re.compile(r"[-+−]?\d[\d.,]*\s?[^\W\d]{1,8}\.?")  # 12 weeks, 1.50 PLN
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    r"(?:[a-z]{3,9},? )?(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(?:\d\d)?"
    rf"|(?:19|20)\d\d-[01]\d|(?:\d\d?(?:st|nd|rd|th|\.)?[- ]?)?{_MONTH}[- ,]*\d{{2,4}}"
    rf"|{_MONTH} \d\d?(?:st|nd|rd|th)?,? \d{{4}})(?:[ T]\d\d?:\d\d.*)?",
    re.I,
)
_BLANKS = {"", "?", ".", "n/a", "#n/a", "nan"}
_MARKUP = re.compile(r"</?[a-z][^<>]*>|\x1b\[[\d;]*m|^[*`]+(?=\w)|(?<=\w\w)(\*\*|`)$")
_SPACES = re.compile(r"[\s\x00-\x1f\u200b\ufeff]+")
UNNAMED = re.compile(r"Unnamed: \d+(\.\d+)?")


def rows(count: int) -> str:
    """Write a count of rows."""
    return f"{count:,} row{'' if count == 1 else 's'}"


def show(value: Any) -> str:
    """Write one value for a message."""
    if isinstance(value, tuple):
        return f"({', '.join(map(show, value))})"
    if isinstance(value, float | np.floating):
        return f"{value:.10g}"
    return repr(str(value)[:80]) if isinstance(value, str) else str(value)[:80]


def some(values: Sequence[Any] | pd.Index, limit: int = 6) -> str:
    """Write the first few values, and count the rest."""
    shown = [show(value) for value in values[:limit]]
    return listing(shown + [""] * (len(values) - len(shown)), limit)


def by_column(lacking: Mapping[Any, int]) -> str:
    """List columns with their counts of missing values, the worst first."""
    worst = sorted(lacking, key=lambda name: -lacking[name])
    return listing([f"{name} ({lacking[name]:,})" for name in worst])


def quoted(name: Any, in_code: bool = True) -> str:
    """Write a column's name as a formula needs it; outside code, `class` is a name."""
    reserved = in_code and keyword.iskeyword(name)
    if isinstance(name, str) and name.isidentifier() and not reserved:
        return name
    text = repr(name.item() if isinstance(name, np.generic) else name)
    if isinstance(name, str) and '"' not in name and "'" not in name:
        text = f'"{text[1:-1]}"'
    return f"Q({text})"


def no_such_column(
    name: Any, frame: pd.DataFrame, outside: bool = False
) -> FormulaError:
    """Explain a name that is not a column; `outside` if the caller has such a name."""
    message = f"The data have no column {name!r}."
    if cause := _likely_cause(name, frame):
        message += f" {cause}"
    elif outside:
        message += (
            " A variable of that name exists outside the data, but rows are only "
            f"read from the data: add it with data.assign({name}=...)."
        )
    found = some(frame.columns, 12) if len(frame.columns) else "none"
    return FormulaError(f"{message} The columns are {found}.")


def _likely_cause(name: Any, frame: pd.DataFrame) -> str | None:
    if name in frame.index.names:
        return "It is in the index: pass data.reset_index()."
    texts = {str(column): column for column in frame.columns}
    key = _squeeze(str(name))
    squeezed = {_squeeze(text): column for text, column in texts.items()}
    if key in squeezed:
        return f"Did you mean {quoted(squeezed[key])}?"
    for text in list(texts)[:3]:
        if text.startswith("sep="):
            return "The first line sets a separator: pass skiprows=1 and that sep=."
        for separator in (";", "\t", "|", ",", " "):
            parts = [_squeeze(part) for part in text.split(separator)]
            if len(parts) > 1 and key in parts and (len(texts) == 1 or len(parts) > 3):
                return (
                    "Several names are in one, so the file was probably read with the "
                    f"wrong separator: pass sep={separator!r}."
                )
    top = frame.iloc[:20, :50]
    for i, (label, *parts) in enumerate(top.itertuples(name=None)):
        parts += label if isinstance(label, tuple) else [label]
        words = [w for c in parts if isinstance(c, str) for w in re.split("[;\t|,]", c)]
        if key in map(_squeeze, words):
            return (
                f"It appears in row {i + 1} of the data, so a title was probably read "
                "as the header: skip the lines above it with skiprows= or header=."
            )
    near = difflib.get_close_matches(key[:100], list(squeezed), 1, 0.7)
    near = near or [other for other in squeezed if len(key) > 2 and key in other]
    if near:
        return f"Did you mean {quoted(squeezed[near[0]])}?"
    if sum(map(_is_number, texts)) >= max(2, len(texts) / 2):
        return "The names are numbers, so the header is probably absent: pass names=."
    if sum(bool(UNNAMED.fullmatch(text)) for text in texts) > len(texts) / 2:
        return "Most columns have no name, so a title was probably read as the header."
    return None


def _squeeze(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.removeprefix("ï»¿").casefold())


def check_text(
    name: Any, levels: pd.Index, counts: Ints, labels_allowed: bool = True
) -> None:
    """Refuse text that is mostly numbers or dates, or that repeats the header."""
    step = max(1, len(levels) // _SAMPLE)
    sample, weight = list(levels[::step]), counts[::step]
    column = f"data[{name!r}]"
    as_labels = f" If they are categories, write C({quoted(name)})."
    otherwise = as_labels if labels_allowed else ""

    def most(matches: list[bool]) -> bool:
        by_label = sum(matches) > len(matches) / 2
        return by_label or bool(weight[matches].sum() > weight.sum() / 2)

    dates = [is_date(label) for label in sample]
    numeric = [_is_number(label, len(levels) > _FEW) for label in sample]
    if (most(dates) or most(numeric)) and name in levels:
        raise DataError(
            f"{name} holds its own name among its values, so the header is repeated "
            f"in the data. Drop those rows, data[{column} != {name!r}], and convert "
            "the columns with pd.to_numeric."
        )
    if most(dates) and not all(dates):
        raise DataError(
            f"{name} holds dates stored as text, and also "
            f"{show(odd := sample[dates.index(False)])}. If that means missing, read "
            f"the file with na_values=[{odd!r}]; if not, correct it.{otherwise}"
        )
    if most(dates):
        raise DataError(
            f"{name} holds dates stored as text, such as {show(sample[0])}, without "
            f"one clear reading. Convert it with pd.to_datetime({column}, format="
            f"{_date_formats(str(sample[0]))}.{otherwise}"
        )
    if most(numeric):
        example, remedy = _conversion(levels, column)
        raise DataError(
            f"{name} holds numbers stored as text, such as {show(example)}. "
            f"{remedy}{otherwise}"
        )


def _date_formats(example: str) -> str:
    if not (match := re.fullmatch(r"\d\d?(\W)\d\d?\W(\d+)", example)):
        return "...), once any rows with other text, such as totals, are dropped"
    year = "%Y" if len(match[2]) == 4 else "%y"
    day, month = (match[1].join([*x, year]) for x in (("%d", "%m"), ("%m", "%d")))
    return f'"{day}") if the day comes first, or with "{month}" if the month does'


def is_date(label: Any) -> bool:
    """Tell whether a label is a date, or text that spells one."""
    if isinstance(label, str):
        return len(label) < 60 and bool(_DATE.fullmatch(label.strip()))
    return isinstance(label, datetime.date)


def _is_number(label: Any, any_unit: bool = False) -> bool:
    if not isinstance(label, str):
        return isinstance(label, numbers.Number) and not isinstance(label, bool)
    text = unicodedata.normalize("NFKC", label).strip()
    patterns = (_NUMBER, _MEASURE) if any_unit else (_NUMBER,)
    return len(text) < 40 and any(pattern.fullmatch(text) for pattern in patterns)


def _conversion(levels: pd.Index, column: str) -> tuple[Any, str]:
    """Pick a value that shows what is wrong, and the remedy for it."""
    values = pd.Series(np.asarray(levels, dtype=object), dtype=object).map(str)
    odd = list(values[pd.to_numeric(values, errors="coerce").isna()][:_SAMPLE])
    convert = f"convert it with pd.to_numeric({column})"
    dotted = values[values.str.contains(".", regex=False)]
    if len(dotted) and dotted.str.fullmatch(r"-?[1-9]\d{0,2}(\.\d{3})+").all():
        remedy = 'If the dot marks thousands, read the file with thousands="."'
        return dotted.iloc[0], f"{remedy}; if not, {convert}."
    if not odd:
        remedy = "If a row of units or notes made it text, read the file with skiprows="
        return values[0], f"{remedy}; if not, {convert}."
    if not (styled := [text for text in odd if _is_number(text, any_unit=True)]):
        remedy = f"If that means missing, read the file with na_values=[{odd[0]!r}]"
        return odd[0], f'{remedy}, or {convert[:-1]}, errors="coerce").'
    dots = ' and thousands="."' if any("." in text for text in styled) else ""
    # The first match wins. No remedy deletes a sign that would change the number.
    remedies = {
        r"[−–(]|\d-$": f"That is a negative number: start it with -, and {convert}.",
        rf"{_UNIT}|[^\W\d]+$": "Bring the values to one unit, take off the MATCH and "
        f"any thousands separator, and {convert}.",
        r",(\d\d?|\d{4,})$|\.\d{3},|^\s*-?0,": "For a decimal comma, read the file "
        f'with decimal=","{dots}.',
        r"(?<=\d),(?=\d{3})": "Read the file with thousands=MATCH, or with "
        'decimal="," if that is a decimal comma.',
        r"(?<=\d)[.'’\s](?=\d{3})": "Read the file with thousands=MATCH.",
    }
    for pattern, remedy in remedies.items():
        for text in styled:
            if match := re.search(pattern, text):
                return text, remedy.replace("MATCH", repr(match[0]), 1)
    return styled[0], f"Correct such values, and {convert}."


def thousands_notes(name: Any, values: Floats) -> list[Note]:
    """Warn of thousands dots that were read as decimal points."""
    if values.dtype != float or round(first := float(values[0]), 3) != first:
        return []
    values = np.abs(values[np.isfinite(values)])
    large, small = values[values % 1 == 0], values[values % 1 != 0]
    misread = (
        min(len(large), len(small)) >= 3
        and values.max() < 1000
        and (small.round(3) == small).all()
        and (small.round(2) != small).mean() > 0.5
        and small.min() > 1
        and np.median(large) > max(100, 20 * np.median(small))
    )
    text = (
        f"{name} mixes whole numbers in the hundreds with small ones that have three "
        "decimals. If 1.234 was written for 1234, read the file with "
        'thousands="." and decimal=",".'
    )
    return [Note(text, warning=True)] if misread else []


def check_value_labels(name: Any, levels: pd.Index, refuse: bool) -> list[Note]:
    """Warn of, or refuse, categories that are numbers with some replaced by text."""
    words = [x for x in levels if isinstance(x, str)] if levels.dtype == object else []
    if not (words and any(isinstance(level, numbers.Real) for level in levels)):
        return []
    text = (
        f"{name} mixes numbers with the labels {some(words)}, as Stata's and SPSS's "
        "value labels do. For the numbers, read the file with "
        f"convert_categoricals=False; for categories, write C({quoted(name)})."
    )
    if refuse:
        raise DataError(text)
    return [Note(text, warning=True)]


def check_late_levels(name: str, levels: pd.Index, new: pd.Index) -> None:
    """Refuse a new level that is an old one in another type, as "7" is 7."""
    known = {_key(level): level for level in levels}
    for level in new:
        old = known.get(_key(level), level)
        if isinstance(old, str) != isinstance(level, str):
            raise DataError(
                f"{name} had the level {show(old)} and now has {show(level)}, one as "
                "text and one not. Read every chunk with the same dtype=."
            )


def label_notes(name: str, levels: pd.Index) -> list[Note]:
    """Warn of labels that stray spaces, markup or types set apart, and of blanks."""
    if levels.dtype.kind != "O" or isinstance(levels.dtype, pd.IntervalDtype):
        return []
    groups: dict[str, list[Any]] = {}
    for level in levels:
        groups.setdefault(_key(level), []).append(level)
    notes = []
    alike = [group for group in groups.values() if _is_one_label(group)]
    if alike:
        more = f" ({len(alike) - 1:,} more sets are alike)" if len(alike) > 1 else ""
        notes.append(
            f"{name} has labels that differ only by case, spaces, markup or type, and "
            f"that count as different categories: {some(alike[0])}{more}. If they are "
            "one, unify them, as with .astype(str).str.strip().str.lower()."
        )
    if blanks := [group[0] for key, group in groups.items() if key in _BLANKS]:
        notes.append(
            f"{name} has the label {some(blanks)}, which counts as a category. If it "
            "marks a missing value, replace it by NaN or read the file with na_values=."
        )
    return [Note(text, warning=True) for text in notes]


def _is_one_label(group: list[Any]) -> bool:
    """Tell slips of typing from codes that differ by case, as aB3 and Ab3 do."""
    if len(group) < 2:
        return False
    if any(label != _seen(label) for label in group):
        return True
    words = [label.removesuffix(".") for label in group]
    usual = all(x in (x.lower(), x.upper(), x.title(), x.capitalize()) for x in words)
    return usual and len(words[0]) > 2 and words[0].replace(" ", "").isalpha()


def _seen(label: Any) -> str:
    """Reduce a label to the text that a reader sees."""
    text = unicodedata.normalize("NFC", html.unescape(str(label)))
    return _SPACES.sub(" ", _MARKUP.sub("", text)).strip()


def _key(label: Any) -> str:
    text = unicodedata.normalize("NFKC", _seen(label)).casefold()
    text = re.sub(r"(?<=[^\W\d])\.$", "", text)
    digits = text.removesuffix(".0")
    return digits.lstrip("0") or "0" if digits.isdecimal() else text
