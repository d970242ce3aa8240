"""Adds up the test cases of Bazel runs, and prints them as one line.

Usage: count_tests.py (BUILD_EVENTS.json | REPORT.xml)...
"""

import json
import sys
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree


def count_report(report: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    for case in ElementTree.parse(report).iter("testcase"):
        if case.find("failure") is not None or case.find("error") is not None:
            counts["failed"] += 1
        elif case.find("skipped") is not None or case.get("status") == "notrun":
            counts["skipped"] += 1
        else:
            counts["passed"] += 1
    return counts


def count_run(events: Path) -> Counter[str]:
    """Reads the reports that this run names, so that stale ones don't count."""
    total: Counter[str] = Counter()
    for line in events.read_text().splitlines():
        event = json.loads(line)
        # A target that is skipped, or doesn't build, has no test result.
        if "targetCompleted" in event["id"] and not event.get("completed", {}).get("success"):
            is_skipped = event.get("aborted", {}).get("reason") == "SKIPPED"
            total["skipped" if is_skipped else "failed"] += 1
        result = event.get("testResult")
        if result is None:
            continue
        counts: Counter[str] = Counter()
        for output in result.get("testActionOutput", []):
            if output["name"] == "test.xml":
                counts += count_report(Path(unquote(urlparse(output["uri"]).path)))
        # A sanitizer can fail a program after its every case has passed.
        if result.get("status") != "PASSED":
            counts["failed"] = max(counts["failed"], 1)
        total += counts
    return total


if __name__ == "__main__":
    each = [
        (count_report if path.endswith(".xml") else count_run)(Path(path)) for path in sys.argv[1:]
    ]
    totals = sum(each, Counter[str]())
    print(f"{totals['passed']} passed, {totals['failed']} failed, {totals['skipped']} skipped")
