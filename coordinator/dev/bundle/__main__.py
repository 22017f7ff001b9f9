"""Build a runtime bundle in the folder that is given."""

import sys
from pathlib import Path

from coordinator import InvalidInput
from coordinator.dev.bundle import build

try:
    print(build(Path(sys.argv[1])))
except InvalidInput as error:
    sys.exit(f"Error: {error}")
