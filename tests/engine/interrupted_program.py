"""A program that catches the SIGINTs which another process sends at random times. It prints its counts."""

import faulthandler
import json
import os
import random
import signal
import subprocess
import sys

from infiniops_jax.llama import LLM

SENDER = """if True:
    import os, random, signal, sys, time
    random.seed(0)
    program = int(sys.argv[1])  # Not os.getppid(), which names another process once the program has died.
    while os.read(0, 1):
        time.sleep(random.uniform(0, 10 ** random.uniform(-4, -1.7)))
        os.kill(program, signal.SIGINT)
"""
PROMPTS = ["Grüße", "a", "Hello there", "日本"]


def options(index, count):
    return {"max_new_tokens": count, "temperature": 3, "seed": [index], "ignore_eos": True, "stop": "never"}


def main(folder, wanted):
    # In float32, what shares a step does not change the tokens.
    llm, choose = LLM(folder, dtype="float32", implementation="cpu"), random.Random(0)
    short = [llm.generate([prompt], **options(index, 4))[0].text for index, prompt in enumerate(PROMPTS)]
    long = [llm.generate([prompt], **options(index, 60))[0].text for index, prompt in enumerate(PROMPTS)]
    calls = [
        lambda i: llm.generate([PROMPTS[i]], **options(i, 4))[0].text,
        lambda i: "".join(llm.stream(PROMPTS[i], **options(i, 4))),
        lambda i: llm.submit(PROMPTS[i], **options(i, 4)).result().text,
        lambda i: "".join(update.text for update in llm.submit(PROMPTS[i], **options(i, 4))),
        lambda i: next(llm.as_completed([PROMPTS[i]], **options(i, 4)))[1].text,
        lambda i: llm.reset_prefix_cache() or short[i],
    ]
    streams, texts = [llm.stream(prompt, **options(i, 60)) for i, prompt in enumerate(PROMPTS[:3])], [""] * 3
    counts = {"interrupts": 0, "calls": 0, "streams": 0, "wrong": 0}
    signalled = []

    def interrupt(*_):
        signalled.append(None)
        raise KeyboardInterrupt

    def call_until_signalled():
        """A function, since in Python 3.13 an interrupt at a `while` can skip a `try` in the same one."""
        os.write(sender.stdin.fileno(), b"x")
        while not signalled:
            index = choose.randrange(len(PROMPTS))
            counts["wrong"] += choose.choice(calls)(index) != short[index]
            counts["calls"] += 1

    signal.signal(signal.SIGINT, interrupt)
    sys.unraisablehook = lambda _: None  # Python drops an interrupt that lands in a finaliser.
    sender = subprocess.Popen([sys.executable, "-S", "-c", SENDER, str(os.getpid())], stdin=subprocess.PIPE)
    while counts["interrupts"] < wanted:
        faulthandler.dump_traceback_later(120, exit=True)
        for index, stream in enumerate(streams):
            if piece := next(stream, ""):
                texts[index] += piece
                continue
            counts["streams"] += 1
            counts["wrong"] += texts[index] != long[index]
            streams[index], texts[index] = llm.stream(PROMPTS[index], **options(index, 60)), ""
            texts[index] = next(streams[index])
        signalled.clear()
        try:
            call_until_signalled()
        except KeyboardInterrupt:
            counts["interrupts"] += 1
    sender.communicate()
    for index, stream in enumerate(streams):
        counts["wrong"] += texts[index] + "".join(stream) != long[index]
    llm.update_weights(llm.weights)  # It raises if an interrupted call has left a request open.
    print(json.dumps(counts))


main(sys.argv[1], int(sys.argv[2]))
