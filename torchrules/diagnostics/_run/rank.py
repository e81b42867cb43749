"""What a rank runs in place of its script, when the script has started it with `subprocess`."""

import pickle
import sys
from pathlib import Path

from torchrules.diagnostics._run.script import print_uncaught
from torchrules.diagnostics._statuses import status_after

if __name__ == "__main__":
    # The script's own `__main__` is about to replace this one, whose globals must outlive that.
    this_module = sys.modules[__name__]
    try:
        pickle.loads(Path(sys.argv[1]).read_bytes())()
    except Exception as error:
        print_uncaught(error)
        sys.exit(status_after(error))
