import json
import subprocess
import sys
from pathlib import Path


def test_2000_real_interrupts_with_streams_open_cause_no_hang_and_no_wrong_text(checkpoint, tmp_path):
    script = Path(__file__).with_name("interrupted_program.py")
    done = subprocess.run(
        [sys.executable, script, checkpoint, "2000"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    counts = json.loads(done.stdout)
    assert (counts["interrupts"], counts["wrong"]) == (2000, 0)
    assert min(counts["calls"], counts["streams"]) > 50
