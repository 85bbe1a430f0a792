"""What the commands share: the machine and its processes here, and a folder for each other job."""

import legacy  # noqa: F401 (It finds the modules that have moved out of this package.)
