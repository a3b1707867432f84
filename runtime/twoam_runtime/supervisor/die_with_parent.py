"""Given `PARENT_PID COMMAND...`, becomes COMMAND, which the kernel kills when the parent dies, even by SIGKILL.

This is a script, and not a `preexec_fn`, because forking a threaded Python would stall the control loop.
"""

import ctypes
import os
import signal
import sys

PR_SET_PDEATHSIG = 1
NICENESS = 5

if __name__ == "__main__":
    if sys.platform == "linux" and ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL) != 0:
        sys.exit("error: the kernel refused to tie this process to its parent")
    if os.getppid() != int(sys.argv[1]):
        sys.exit(1)  # The parent died first.
    os.setpgid(0, 0)  # Ctrl-C goes to the parent alone, which stops the arm before it stops anything else.
    os.nice(NICENESS)  # On busy cores, the tick goes first.
    os.execv(sys.argv[2], sys.argv[2:])
