"""A check's outcome as JUnit XML."""

from __future__ import annotations

import re
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from paceline.runs.measuring.checking import CheckedMetric, CheckOutcome
from paceline.runs.narration import figure, plain


def describe(line: CheckedMetric) -> str:
    if line.value is None:
        return f"the run gave no {line.metric}"
    way = "at least" if line.at_least else "at most"
    needed = f"{way} {figure(line.limit)}, from a baseline of {figure(line.baseline)}"
    return f"{line.metric} is {figure(line.value)}, and must be {needed}"


def document(name: str, outcome: CheckOutcome) -> bytes:
    cases = [(line.metric, "" if line.passed else describe(line)) for line in outcome.lines]
    cases = cases or [("baseline", outcome.problem or "")]
    counts = {"tests": str(len(cases)), "failures": str(sum(bool(why) for _, why in cases))}
    root = Element("testsuites", counts)
    suite = SubElement(root, "testsuite", counts, name=_text(name), errors="0")
    for metric, why in cases:
        case = SubElement(suite, "testcase", classname=_text(name), name=_text(metric))
        if why:
            SubElement(case, "failure", message=_text(why))
    indent(root)
    return bytes(tostring(root, "utf-8", xml_declaration=True)) + b"\n"


def _text(value: str) -> str:
    return re.sub("[\ufffe\uffff]", "\ufffd", plain(value))  # XML has no way to spell these
