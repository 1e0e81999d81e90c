"""lockstep-report, lockstep-compare and lockstep-scaling. They only read what a run has written."""

import sys

# Many clusters' own python3 is older, and would stumble over the first annotation.
if tuple(sys.version_info) < (3, 10):
    sys.stderr.write("error: this is Python " + sys.version.split()[0] + "; load or install 3.10 or newer\n")
    sys.exit(2)
