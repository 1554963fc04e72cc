"""Huge prompts and runaway templates are refused, in one process that has caps on memory and time."""

import json
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from infiniops_jax.llama.prompts import Chat, token_ids
from infiniops_jax.text import template_budget
from support.made_tokenizers import CHATML, backend, load, user

SPARE_BYTES, CPU_SECONDS = 500 * 2**20, 60
TIME, SIZE, MEMORY, BITS = "ran for more than", "built a text or a list", "held more than", "an integer of"
BIG = "{% set big = 'x' * 1000000 %}"


def repeat(start, step, times=99):
    loop = f"{{% for i in range({times}) %}}{{% set ns.x = {step} %}}{{% endfor %}}"
    return f"{{% set ns = namespace(x={start}) %}}{loop}{{{{ ns.x }}}}"


def nested_loops(body, condition=""):
    inner = f"{{% for j in range(99999) {condition} %}}{body}{{% endfor %}}"
    return f"{{% for i in range(99999) %}}{inner}{{% endfor %}}"


TEMPLATES = {
    "nested loops": (nested_loops(""), TIME),
    "loops that skip": (nested_loops("", "if false"), TIME),
    "loops over text": ("{% set s = 'x' * 99999 %}" + nested_loops("").replace("range(99999)", "s"), TIME),
    "recursion": ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(50) }}", TIME),
    "slow filters": ("{{ range(50000) | reject('in', range(50000) | list) | list }}", TIME),
    "output": (nested_loops("x" * 1000), SIZE),
    "output in a block": (BIG + "{% set x %}" + nested_loops("{{ [big] }}") + "{% endset %}", MEMORY),
    "values in frames": (
        BIG + "{% macro f(n) %}{% set own = big ~ n %}{{ f(n + 1) }}{{ own }}{% endmacro %}{{ f(0) }}",
        MEMORY,
    ),
    "doubling by +": (repeat("'x'", "ns.x + ns.x"), SIZE),
    "doubling by ~": (repeat("'x'", "ns.x ~ ns.x"), SIZE),
    "doubling a list": (repeat("[1]", "ns.x + ns.x"), SIZE),
    "a list that holds one twice": (repeat("[1]", "[ns.x, ns.x]"), SIZE),
    "a dict that holds one twice": (repeat("1", "dict(a=ns.x, b=ns.x)"), SIZE),
    "escaping again": (repeat("'\"'", "ns.x | tojson"), SIZE),
    "squaring": (repeat("3", "ns.x * ns.x"), BITS),
    "a long template": ("{{ 1 }}" * 10**5, "has 700,000 characters"),
    **{
        expression: (BIG + "{{ " + expression + " }}", error)
        for expression, error in {
            "'x' * 10**10": SIZE,
            "10**10 * [1]": SIZE,
            "9 ** (9 ** 99)": BITS,
            "1 | round(-1000000000)": BITS,
            "'x' | center(10000000000)": SIZE,
            "'x'.ljust(10**10)": SIZE,
            "('\t' * 99999).expandtabs(tabsize=99999)": SIZE,
            "('\\n' * 99999) | indent(99999, blank=true)": SIZE,
            "big.replace('x', big)": SIZE,
            "big | replace(new=big, old='')": SIZE,
            "big.translate({120: big})": SIZE,
            "big.join(['a'] * 9999)": SIZE,
            "range(9999) | join(big)": SIZE,
            "range(99999) | map('center', 99999) | list": SIZE,
            "[1] | batch(10**10, 0) | list": SIZE,
            "[1] | slice(10**10) | list": SIZE,
            "'%9999999999s' % 1": SIZE,
            "'%*s' | format(10**10, 1)": SIZE,
            "('%(a)s' * 9999) % {'a': big}": SIZE,
            "'{:{}{}}'.format(1, 99999, 99999)": SIZE,
            "('{0}' * 9999).format(big)": SIZE,
            "range(9999) | list | tojson(indent=999999)": SIZE,
            "range(9999) | list | tojson(separators=(big, big))": SIZE,
            "big | wordwrap(1)": SIZE,
            "lipsum(10**9)": "'lipsum' is undefined",
        }.items()
    },
}


def nested(levels, copies=1):
    data = []
    for _ in range(levels):
        data = [data] * copies
    return data


PROMPTS = {
    "10 MB": (lambda: "red fox " * 1_250_000, "10,000,000 characters leave no room"),
    "10 MB in one word": (lambda: "x" * 10**7, "10,000,000 characters leave no room"),
    "10 MB in a dict": (lambda: {"prompt": "x" * 10**7}, "10,000,000 characters leave no room"),
    "10 MB in a chat": (lambda: Chat([user("</s>x" * 2_000_000)], {}), "characters leave no room"),
    "200 MB": (lambda: "x" * 200_000_000, "200,000,000 characters, and the limit is 50,000,000"),
    "200 MB in a chat": (lambda: Chat([user("x" * 200_000_000)], {}), r"`messages\[0\]` takes the chat past"),
    "deep message": (lambda: Chat([user("") | {"a": nested(10**5)}], {}), r"`messages\[0\]` is nested more"),
    "deep tools": (lambda: Chat([user("")], {"tools": [{"a": nested(10**5)}]}), "`tools` is nested more"),
    "shared lists": (lambda: Chat([user("")], {"a": [["x" * 999] * 999] * 10**6}), "`a` takes the chat past"),
}


def refusals(folder):
    """Runs in the process under the caps."""
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + SPARE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + CPU_SECONDS,) * 2)
    made, errors = backend("byte level"), {}

    def refusal(prompt, template):
        try:
            token_ids(prompt, load(folder, made, template), 999, 131_072)
        except ValueError as error:
            return str(error)

    for name, (make, _) in PROMPTS.items():
        errors[name] = refusal(make(), CHATML)
    seconds = template_budget.MAX_SECONDS
    for name, (template, error) in TEMPLATES.items():
        # One case waits for the real limit.
        template_budget.MAX_SECONDS = 0.1 if error == TIME and name != "nested loops" else seconds
        errors[name] = refusal(Chat([user("Hi")], {}), template)
    return errors


def test_each_is_refused_within_the_caps():
    tests = str(Path(__file__).parents[1])
    script = (
        f"import runpy, sys; sys.path.insert(0, {tests!r}); runpy.run_path({__file__!r}, None, '__main__')"
    )
    done = subprocess.run([sys.executable, "-Pc", script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    errors = json.loads(done.stdout)
    expected = {name: error for name, (_, error) in (PROMPTS | TEMPLATES).items()}
    assert {name: errors[name] for name in expected if not re.search(expected[name], str(errors[name]))} == {}
    assert errors["nested loops"] == "the chat template in tokenizer_config.json ran for more than 3 seconds"


@pytest.mark.parametrize("template", [CHATML, repeat("''", "ns.x + messages[i].content", 1000)])
def test_a_long_chat_is_within_the_limits(tmp_path, template):
    tokenizer = load(tmp_path, backend("byte level"), template)
    ids = tokenizer.apply_chat_template([user(" fox" * 75)] * 1000)
    assert ids.count(tokenizer.encode(" fox")[-1]) == 75_000


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        print(json.dumps(refusals(Path(name))))
