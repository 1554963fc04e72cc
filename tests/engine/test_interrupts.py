import dis
import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest

from infiniops_jax.llama import LLM


def test_2000_real_interrupts_with_streams_open_cause_no_hang_and_no_wrong_text(checkpoint, tmp_path):
    script = Path(__file__).with_name("interrupted_program.py")
    done = subprocess.run(
        [sys.executable, script, checkpoint, "2000"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    counts = json.loads(done.stdout)
    assert (counts["interrupts"], counts["wrong"]) == (2000, 0)
    assert min(counts["calls"], counts["streams"]) > 50


def interrupt_a_backward_jump(number, call):
    """Gives the `KeyboardInterrupt`, or `None` if the package's loops jump back fewer times."""
    jumps = itertools.count()

    def trace(frame, event, _):
        if not frame.f_globals["__name__"].startswith(("infiniops_jax.llama", "infiniops_jax.engine")):
            return None
        frame.f_trace, frame.f_trace_opcodes = trace, True
        is_jump = event == "opcode" and dis.opname[frame.f_code.co_code[frame.f_lasti]] == "JUMP_BACKWARD"
        if is_jump and next(jumps) == number:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 sends no opcode events unless a frame has asked.
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        sys.settrace(previous)


@pytest.mark.smoke  # Python 3.13 lets an interrupt at some loops' ends skip the `try` around them.
@pytest.mark.parametrize("method", ["generate", "stream", "as_completed"])
def test_an_interrupt_at_the_end_of_any_loop_leaves_no_request_open(checkpoint, method):
    llm = LLM(checkpoint)

    def call():
        list(getattr(llm, method)("Hello", max_new_tokens=3, ignore_eos=True))

    for number in itertools.count():
        if not (interrupt := interrupt_a_backward_jump(number, call)):
            break
        assert interrupt.__traceback__  # A notebook keeps it, and with it each frame's variables.
        assert llm.reset_prefix_cache()
    assert number > 3
