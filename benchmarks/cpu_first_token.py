"""Time from the command to its first token on the CPU, with the model on disk, against transformers."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from infiniops_jax.cli.flags import DEFAULT_MODEL

PROMPT, ROUNDS = "What is gravity?", 5
TRANSFORMERS = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="auto")
messages = [{"role": "user", "content": sys.argv[2]}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=1, do_sample=False)[0, -1]), flush=True)
"""


def seconds_to_output(command: list[str], **settings: str) -> float:
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | settings
    start = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment
    ) as process:
        assert process.stdout
        os.read(process.stdout.fileno(), 1)
        seconds = time.perf_counter() - start
        _, errors = process.communicate()
    if process.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{errors.decode()}")
    return seconds


def main() -> None:
    ours = [str(Path(sys.executable).with_name("infiniops-jax")), "generate", "--prompt", PROMPT]
    ours += ["--temperature", "0"]  # As transformers' `do_sample=False`.
    theirs = [sys.executable, "-c", TRANSFORMERS, DEFAULT_MODEL, PROMPT]
    rounds = []
    for _ in range(1 + ROUNDS):  # The first downloads the model, and reads everything from disk.
        with tempfile.TemporaryDirectory() as cache:
            settings = {"JAX_COMPILATION_CACHE_DIR": cache, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
            first, again = (seconds_to_output(ours, **settings) for _ in range(2))
        rounds.append((first, again, seconds_to_output(theirs)))
    medians = [statistics.median(times) for times in zip(*rounds[1:], strict=True)]
    print("| Command | Seconds |\n|---|---|")
    names = "`infiniops-jax generate`, the first time", "With its compiled steps cached", "transformers"
    for name, seconds in zip(names, medians, strict=True):
        print(f"| {name} | {seconds:.1f} |")


if __name__ == "__main__":
    main()
