"""What a cell's text may mean: a gap, a number or a date, each as people write it. The readings are DuckDB's SQL."""

import re
import unicodedata
from collections.abc import Collection, Iterable

TEXT_GAPS = ("", "?", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null")
NUMBER_GAPS = (*TEXT_GAPS, "-", "--", "\u2013", "\u2014", ".", "n.a.", "none", "nil", "\\n")
"""Among words, some of these may be a real category."""

_EXPONENT = r"([eE][-+]?\d+)?"
PLAIN = {mark: rf"[-+]?(\d+[{mark}]?\d*|[{mark}]\d+){_EXPONENT}" for mark in ".,"}
"""By decimal mark: a number with nothing around it or between its digits."""
_GROUPED = {
    mark: rf"[-+]?[1-9]\d{{0,2}}([{group} ']\d{{2,3}})*[{group} ']\d{{3}}([{mark}]\d*)?" for mark, group in (".,", ",.")
}
NUMBER = {mark: f"{PLAIN[mark]}|{_GROUPED[mark]}" for mark in ".,"}
COMPACT_DATE = r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"

_TIMES = ("", "-%H:%M", "-%H:%M:%S", "-%H:%M:%S-%n", "-%I:%M-%p", "-%I:%M:%S-%p")
_DAYS = {
    "dmy": ("%d-%m-%y", "%d-%m-%Y"),
    "mdy": ("%m-%d-%y", "%m-%d-%Y"),
    "named": [
        day.replace("M", month) for day in ("%d-M-%y", "%d-M-%Y", "M-%d-%y", "M-%d-%Y") for month in ("%b", "%B")
    ],
    "ymd": ("%Y-%m-%d", "%Y-%b-%d"),
}


def marks_that_fit(cells: Iterable[str]) -> set[str]:
    """The decimal marks with which all of `cells` are numbers."""
    cells = list(cells)
    return {mark for mark, pattern in NUMBER.items() if all(map(re.compile(pattern, re.ASCII).fullmatch, cells))}


def plain_marks(cells: Collection[str]) -> set[str]:
    """The decimal marks with which all of `cells` are plain numbers. There is none if they may all be dates."""
    if all(map(re.compile(COMPACT_DATE).fullmatch, cells)):
        return set()
    return {mark for mark, pattern in PLAIN.items() if all(map(re.compile(pattern).fullmatch, cells))}


def numbers_among(words: Iterable[str]) -> list[float]:
    return [float(word) for word in words if re.fullmatch(PLAIN["."], word)]


def spelling(label: str) -> str:
    """What is the same in "Oslo", "oslo" and "Oslo.". In labels as short as "Aa" and "AA", the case may matter."""
    text = " ".join(unicodedata.normalize("NFKC", label).split())
    bare = text.removesuffix(".")
    return bare.casefold() if len(bare) > 2 or bare.casefold() == "no" else text


def tidied(label: str) -> str:
    """As `spelling`, but with the case as it is."""
    return " ".join(unicodedata.normalize("NFKC", label).split()).removesuffix(".")


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def trimmed(cell: str) -> str:
    return f"trim(coalesce({cell}, ''), ' \t\r\n\u00a0')"


def is_gap(text: str) -> str:
    return f"lower({text}) IN ({', '.join(f'{chr(39)}{gap}{chr(39)}' for gap in NUMBER_GAPS)})"


def plain_number(cell: str, mark: str | None) -> str:
    """The quick reading, for most columns. A gap is NaN, and a cell that needs a closer look is infinity."""
    number = {
        ".": f"try_cast({cell} AS DOUBLE)",
        ",": f"try_cast(replace(replace({cell}, '.', '!'), ',', '.') AS DOUBLE)",
        None: f"try_cast(replace({cell}, '.', '!') AS DOUBLE)",
    }[mark]
    return f"coalesce({number}, CAST(CASE WHEN {is_gap(trimmed(cell))} THEN 'nan' ELSE 'inf' END AS DOUBLE))"


def number(text: str, mark: str) -> str:
    """Also with thousands marked, a currency sign, a per cent sign, or a minus in any of its forms. Else NULL."""
    bare = f"regexp_replace(translate({text}, '\u2212\u00a0\u202f\u2019', '-  '''), ' ?[$€£¥₹%] ?', '', 'g')"
    signed = rf"regexp_replace({bare}, '^\((.*)\)$|^(.*\d)-$', '-\1\2')"
    digits = f"replace(regexp_replace({signed}, '[{',' if mark == '.' else '.'} '']', '', 'g'), ',', '.')"
    scaled = f"{digits} || CASE WHEN contains({text}, '%') THEN 'e-2' ELSE '' END"
    pattern = NUMBER[mark].replace("'", "''")
    value = f"CASE WHEN regexp_full_match({signed}, '{pattern}') THEN try_cast({scaled} AS DOUBLE) END"
    return f"nullif(nullif({value}, CAST('inf' AS DOUBLE)), CAST('-inf' AS DOUBLE))"


def date(text: str, order: str) -> str:
    """Seconds since 1970, with `order` deciding what 01/02/2024 is. A time zone, where there is one, is applied."""
    words = (
        rf"regexp_replace(lower({text}), '^(mon|tue|wed|thu|fri|sat|sun)[a-z]*[,. ]+|(\d)(st|nd|rd|th)\b', '\2', 'g')"
    )
    dashed = f"regexp_replace({words}, '[-/., \u202f]+', '-', 'g')"

    def by(days: str) -> str:
        formats = ", ".join(f"'{day}{time}'" for time in _TIMES for day in _DAYS[days])
        return f"try_strptime({dashed}, [{formats}])"

    offset = rf"regexp_extract({text}, ':\d\d(?:\.\d+)? ?([-+]\d\d):?(\d\d)?$', {{}})"
    hours, minutes = (f"coalesce(try_cast({offset.format(group)} AS INTEGER), 0)" for group in (1, 2))
    zone = f"{hours} * 3600 + {minutes} * CASE WHEN starts_with({offset.format(1)}, '-') THEN -60 ELSE 60 END"
    local = rf"regexp_replace({text}, '(:\d\d(?:\.\d+)?) ?(Z|UTC|[-+]\d\d:?(\d\d)?)$', '\1')"
    return rf"""CASE
        WHEN regexp_full_match({text}, '{COMPACT_DATE}') THEN epoch(try_strptime({text}, '%Y%m%d'))
        WHEN regexp_matches({text}, '^\d{{4}}[-/.]')
            THEN coalesce(epoch(try_cast({local} AS TIMESTAMP)) - ({zone}), epoch({by("ymd")}))
        WHEN regexp_matches({text}, '^\d\d?\.\d\d?\.\d\d') THEN epoch({by("dmy")})
        WHEN regexp_matches({text}, '^\d\d?[-/]\d\d?[-/]\d\d') THEN epoch({by(order)})
        WHEN regexp_matches({text}, '\d.*[-/., ].*\d\d') THEN epoch({by("named")})
    END"""
