"""The order of a column of text that is declared ordinal. The alphabet would put "high" before "low"."""

import re
from collections.abc import Sequence

from jaxhllm.data.spelling import folded

_SCALES = [
    scale.split(",")
    for scale in (
        "none,very low,low,lower,mid,middle,med,medium,moderate,average,normal,upper,high,very high",
        "xs,s,m,l,xl,xxl",
        "tiny,very small,small,mid,medium,big,large,very large,huge",
        "very bad,very poor,bad,poor,fair,ok,average,good,very good,great,excellent",
        "never,rarely,seldom,occasionally,sometimes,often,usually,very often,always",
        "none,slight,mild,moderate,severe,very severe",
        "none,few,some,many,most,all",
        "strongly disagree,disagree,somewhat disagree,slightly disagree,neutral,neither agree nor disagree,"
        "slightly agree,somewhat agree,agree,strongly agree",
        "very dissatisfied,dissatisfied,neutral,satisfied,very satisfied",
        "a+,a,a-,b+,b,b-,c+,c,c-,d+,d,d-,e,f",
        "i,ii,iii,iv,v,vi,vii,viii,ix,x",
        ",".join("abcdefghijklmnopqrstuvwxyz"),
    )
]
_NUMBER = re.compile(r"(?:(?<![\w.%])-)?\d+(?:,\d{3})*(?:\.\d+)?")
_BELOW = re.compile(r"[<≤]|under|below|less|fewer|up to")


def plain_order(labels: Sequence[str]) -> list[str] | None:
    """The labels in order if they are a usual scale of words, or differ in their first numbers. Otherwise None.

    >>> plain_order(["high", "Low", "mid"]), plain_order(["10-19", "5-9", "<5"]), plain_order(["red", "tan", "blue"])
    (['Low', 'mid', 'high'], ['<5', '5-9', '10-19'], None)
    """
    words = {label: folded(label).replace("_", " ") for label in labels}
    for scale in _SCALES:
        if set(words.values()) <= set(scale):
            return sorted(labels, key=lambda label: scale.index(words[label]))
    keys = {
        label: (float(number[0].replace(",", "")), not _BELOW.match(text), len(_NUMBER.findall(text)) < 2)
        for label, text in words.items()
        if (number := _NUMBER.search(text))
    }
    # Different units, as in "2 weeks" and "1 month", leave the order open.
    units = {word.removesuffix("s") for text in words.values() for word in re.findall(r"\d ?([a-z]+)", text)}
    if (
        len(set(keys.values())) == len(labels)
        and len(units - {"to", "and", "or", "st", "nd", "rd", "th"}) < 2
    ):
        return sorted(labels, key=keys.__getitem__)
    return sorted(labels) if len(labels) <= 2 else None
