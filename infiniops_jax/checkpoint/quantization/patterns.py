"""Matches a config's regular expressions against module names.

A pattern can take exponential time, and nothing interrupts `re` on another thread. So they run in a process
of their own, which the system ends when its time is up.
"""

import json
import subprocess
import sys
from collections.abc import Sequence

MAX_SECONDS = 5.0  # Of CPU time, for all the patterns of a key.

# It prints each pattern's index before it starts on it, and the result last.
_PROGRAM = """
import json, re, resource, signal, sys, warnings
seconds, patterns, names = json.load(sys.stdin)
warnings.simplefilter("ignore")
try:
    resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
except (OSError, ValueError):
    pass
signal.signal(signal.SIGPROF, signal.SIG_DFL)
signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
signal.setitimer(signal.ITIMER_PROF, seconds)
found = {}
for index, pattern in enumerate(patterns):
    print(index, flush=True)
    match = re.compile(pattern).match
    found.update({name: index for name in names if name not in found and match(name)})
signal.setitimer(signal.ITIMER_PROF, 0)
print(json.dumps(found))
"""


def first_matches(key: str, patterns: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """For each name that one matches from its start, the index of the first such pattern."""
    if not patterns:
        return {}
    done = subprocess.run(
        [sys.executable, "-I", "-S", "-c", _PROGRAM],
        input=json.dumps([MAX_SECONDS, list(patterns), list(names)]).encode(),
        capture_output=True,
        check=False,
    )
    lines, reason = done.stdout.splitlines(), done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    if not lines:
        raise RuntimeError(f"Could not start {sys.executable} to match the patterns of `{key}`: {reason}")
    if done.returncode == 0:
        return json.loads(lines[-1])
    fault = f"fails with {reason:.200}" if reason else f"does not finish within {MAX_SECONDS:g} seconds"
    raise ValueError(f"the pattern {patterns[int(lines[-1])]!r:.200} of `{key}` {fault}")
