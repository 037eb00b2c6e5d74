"""Print the arguments that make pytest leave out the CUDA cases that have passed under the sanitizers.

    python .ci/repeats.py REPORT.xml

The fake driver builds the kernels itself, so without the sanitizers those cases would only check less.
"""

import sys
from xml.etree import ElementTree

if __name__ == "__main__":
    for case in ElementTree.parse(sys.argv[1]).iter("testcase"):
        path, name = case.attrib["classname"].replace(".", "/"), case.attrib["name"]
        if "cuda" in name.partition("[")[2] and len(case) == 0:  # a failure or a skip is a child element
            print(f"--deselect={path}.py::{name}")
