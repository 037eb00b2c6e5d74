"""Prompts that drafting is measured on."""

_FILE = '''\
import csv
import sys
from collections import defaultdict


def read_readings(path):
    """Return the rows of a file with the columns station, day and rainfall."""
    with open(path, newline="") as file:
        return [row for row in csv.DictReader(file) if row["rainfall"]]


def totals_by_station(readings):
    totals = defaultdict(float)
    for row in readings:
        totals[row["station"]] += float(row["rainfall"])
    return dict(totals)


def wettest_day(readings, station):
    own = [row for row in readings if row["station"] == station]
    if not own:
        raise ValueError(f"no readings for {station}")
    return max(own, key=lambda row: float(row["rainfall"]))["day"]


def main():
    readings = read_readings(sys.argv[1])
    for station, total in sorted(totals_by_station(readings).items()):
        print(f"{station}: {total:.1f} mm, most on {wettest_day(readings, station)}")


if __name__ == "__main__":
    main()
'''

WORKLOADS = {
    "prose": "Write a long story about a lighthouse keeper who finds a letter in a bottle.",
    "code": "Write a Python class for a least-recently-used cache with get, put and resize methods, and tests for it.",
    "edit": f"```python\n{_FILE}```\n\nRename the function read_readings to load_rows. Reply with the whole file.",
}
