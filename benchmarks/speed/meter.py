"""Run a command, then print its peak memory in kilobytes as the last line."""

import os
import sys

if __name__ == "__main__":
    _, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
    print(f"\n{usage.ru_maxrss}")
    sys.exit(os.waitstatus_to_exitcode(status))
