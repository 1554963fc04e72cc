"""Reading `--prompts-file`, which needs no model."""

import csv
import gzip
import io
import json
import random
import subprocess
import sys
import zipfile

import pytest

from infiniops_jax.cli.prompts_file import read_prompts
from infiniops_jax.llama.prompts import Chat
from support.command_line import assert_one_error_line

LINES = ["Grüße, 世界", " two  spaces ", "a\u2028b\x0cc"]
SYSTEM, USER = {"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}
TOOLS = [{"name": "add"}]


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save_and_read(name, content, *format):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_prompts(name, *format)

    return save_and_read


def prompts(entries):
    return [entry.prompt for entry in entries]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(("newline", "ending"), [("\r\n", "\n"), ("\r", ""), ("\n", "\n\n \n")])
def test_files_as_people_save_them_read_the_same(read, encoding, newline, ending):
    objects = [json.dumps({"prompt": line}, ensure_ascii=False) for line in LINES]
    files = {
        "p.txt": LINES,
        "p.jsonl": objects,
        "p.NDJSON": objects,
        "p.json": ["[", ",\n".join(objects), "]"],
        "p.csv": ["id,prompt", *(f'1,"{line}"' for line in LINES)],
        "p.tsv": ["id\tprompt", *(f"1\t{line}" for line in LINES)],
    }
    for name, lines in files.items():
        content = ("\n".join(lines) + ending).replace("\n", newline).encode(encoding)
        assert prompts(read(name, content)) == LINES, name


@pytest.mark.parametrize(
    "content",
    [
        'id,prompt\n7,"Hi, you"\n08,Bye\n',
        "ID;Prompt\n7;Hi, you\n08;Bye",
        "id\tPROMPT \tnotes\n7\tHi, you\n08\tBye\tlater",
        'My prompts,\nSaved: Monday\n,\n\nid,prompt\n7,"Hi, you"\n,\n\n08,Bye\n,\n',
        'Prompt\n\nid,prompt\n7,"Hi, you"\n08,Bye\n',
        "sep=;\nid;prompt;;\n7;Hi, you;;\n08;Bye;;\n",
        ',"prompt","id"\n0,"Hi, you",7\n1,Bye,08\n',
        'id, prompt\n7, "Hi, you"\n08, Bye\n',
        '\ufeffid,prompt\n7,"Hi, you"\n\ufeffid,prompt\n08,Bye\n',
        "```\n| id | prompt |\n|---|:---|\n| 7 | Hi, you |\n| 08 | Bye |\n```\n",
    ],
)
def test_a_table_gives_the_clean_files_prompts(read, content):
    assert [(e.id, e.prompt) for e in read("p.csv", content)] == [("7", "Hi, you"), ("08", "Bye")]


def test_a_table_of_one_column_keeps_its_commas(read):
    assert prompts(read("p.csv", 'prompt\nHi, you; all\n\n"Two\nlines"\n')) == ["Hi, you; all", "Two\nlines"]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_any_text_survives_a_table(read, delimiter):
    rng, file = random.Random(0), io.StringIO()
    texts = ["".join(rng.sample([*",;\t|\"' \n\\é[{", "x"], 13)) for _ in range(200)]
    csv.writer(file, delimiter=delimiter).writerows([("id", "prompt"), *enumerate(texts)])
    assert prompts(read("p.csv", file.getvalue())) == texts


@pytest.mark.parametrize(
    "content",
    [
        json.dumps([{"prompt": "Hi"}, {"prompt": "Bye"}], indent=2),
        '["Hi", {"prompt": "Bye", "messages": null}]',
        '{"prompt": "Hi"}\n\n\ufeff{"Prompt": "Bye"}',
        '{\n  "prompt": "Hi"\n}\n{\n  "prompt": "Bye"\n}\n',
    ],
)
def test_json_is_an_array_or_one_value_after_another(read, content):
    assert prompts(read("p.json", content)) == ["Hi", "Bye"]


def test_an_array_on_one_line_may_be_longer_than_a_prompt(read, monkeypatch):
    monkeypatch.setattr("infiniops_jax.cli.json_input.MAX_PROMPT_CHARACTERS", 50)
    monkeypatch.setattr("infiniops_jax.cli.text_input._CHUNK_BYTES", 7)
    texts = ["é" * (1 + index % 36) for index in range(200)]
    content = json.dumps([{"prompt": text} for text in texts], ensure_ascii=False)
    assert prompts(read("p.json", content)) == texts
    with pytest.raises(ValueError, match=r"Item 2 \(line 1\) of p.json: it is longer than the limit"):
        read("p.json", json.dumps(["ok", "x" * 49]))


def test_blank_lines_of_text_are_skipped_and_counted(read):
    entries = read("p.txt", "\nOne\n \t\n\nTwo\n")
    assert [(e.place, e.prompt) for e in entries] == [("Line 2 of p.txt", "One"), ("Line 5 of p.txt", "Two")]


@pytest.mark.parametrize(
    "line", ['{"a": 1} is what?', "[Urgent] Fix this", "[1, 2, 3]", "Rank these words: cue, prompt, hint"]
)
def test_text_that_only_resembles_a_format_is_text(read, line):
    assert prompts(read("p.txt", line)) == [line]


def test_the_format_wins_over_the_extension_and_the_looks(read, monkeypatch):
    assert prompts(read("p.jsonl", '{"prompt": "Hi"}', "text")) == ['{"prompt": "Hi"}']
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"id,prompt\n1,Hi")))
    assert prompts(read_prompts("-", "csv")) == ["Hi"]


def test_columns_mean_what_keys_mean(read):
    keys = {"id": "a", "prompt": "Hi", "system": "Be brief", "tools": TOOLS, "max_tokens": 20, "mine": 1}
    keys |= {"temperature": 0.5, "stop": ["\n", "."], "top_k": -1, "seed": 3, "n": 1}
    table = "id;Prompt;System;tools;Max Tokens;mine;temperature;stop;topK;seed;n\n"
    table += r'a;Hi;Be brief;[{"name": "add"}];20.0;x;0,5;["\n", "."];-1;3;1'
    options = {"max_new_tokens": 20, "temperature": 0.5, "stop": ["\n", "."], "top_k": 0, "seed": 3, "n": 1}
    for [entry] in (read("p.jsonl", json.dumps(keys)), read("p.csv", table)):
        assert (entry.id, entry.options) == ("a", options)
        assert entry.prompt == Chat([SYSTEM, USER], {"tools": TOOLS})


def test_cells_that_are_empty_or_plain(read):
    entries = read("p.csv", "prompt,stop,max_new_tokens,system\nA,,,\nB,[END],2E+01\nC, fox")
    assert prompts(entries) == ["A", "B", "C"]
    assert [e.options for e in entries] == [{}, {"stop": ["[END]"], "max_new_tokens": 20}, {"stop": [" fox"]}]


def spreadsheet():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    return file.getvalue()


def line(**keys):
    return json.dumps({"prompt": "Hi"} | keys)


REFUSALS = [
    ("p.txt", "\r\n", "p.txt holds no prompts"),
    ("p.txt", "ok\r\nok\r\nété".encode("cp1252"), "Line 3 of p.txt: the byte 0xe9 is not utf-8"),
    ("p.txt", line(), "p.txt looks like JSON, not like one prompt a line. Pass --format json"),
    ("p.txt", '[\n {"prompt": "Hi"}\n]', "or --format text if each line is a prompt"),
    ("p.txt", '```json\n["Hi"]\n```', "looks like JSON"),
    ("p.txt", "Title\nid\tPrompt\n1\tHi", "p.txt looks like CSV"),
    ("p.xlsx", spreadsheet(), "p.xlsx is a spreadsheet"),
    ("p.csv", spreadsheet(), "p.csv is a spreadsheet"),
    ("p.jsonl.gz", gzip.compress(b"{}"), "p.jsonl.gz is compressed with gzip"),
    ("p.txt", r"{\rtf1\ansi Hi}", "p.txt is a rich text file"),
    ("p.db", "SQLite format 3\0", "Line 1 of p.db: it has a NUL byte, so the file is binary"),
    ("p.csv", "id,question\n1,Hi", "no header with a column named `prompt`"),
    ("p.csv", "id,prompt\n", "p.csv holds no prompts"),
    ("p.csv", "prompt,Prompt\na,b", "Line 1 of p.csv: the header has more than one `prompt` column"),
    ("p.csv", 'id,prompt\n1,"a\nb"\n2,Hi, you', "Line 4 of p.csv: it has 3 cells, and the header names 2"),
    ("p.csv", 'id,prompt\n1,"Hi\n2,Bye', "Line 2 of p.csv: a cell starts with a double quote"),
    ("p.csv", "id,prompt\n1,Hi\n2,", "Line 3 of p.csv: it must have just one of prompt, messages"),
    ("p.csv", "prompt;max_tokens\nHi;1.000", '`max_tokens` must be an integer, in digits alone, got "1.000"'),
    ("p.csv", "prompt,system\nHi,NA", "`system` is 'NA'. Leave the cell empty"),
    ("p.csv", "prompt;stop\nHi;['a', 'b']", "`stop` must be a text or a list of texts, in JSON"),
    ("p.csv", "prompt,Best Of\nHi,2", "the option `best_of` is not supported"),
    ("p.json", '[{"prompt": "a"},\n{"prompt": 1}]', "Item 2 (line 2) of p.json: `prompt` must be text"),
    ("p.json", '["a"\n"b"]', "Item 1 (line 1) of p.json: a `,` or `]` must follow it"),
    ("p.json", '["a",\n"b"', "Line 2 of p.json: the file ends before the `]`"),
    ("p.json", '["a"]\n["b"]', "Line 2 of p.json: nothing may follow the JSON array"),
    ("p.json", '{"prompts": ["a"]}', "just one of prompt, messages, token_ids, and has prompts"),
    ("p.jsonl", '{"prompt": "ok"}\n\n{"prompt": ""}', "Line 3 of p.jsonl: it is empty"),
    ("p.jsonl", '{"prompt": "ok"}\n{"prompt": "cut', "Line 2 of p.jsonl: it is not valid JSON"),
    ("p.jsonl", '{"token_ids": [1, true]}', "`token_ids` must be a list of integers, got [1, true]"),
    ("p.jsonl", '{"prompt": ["a"]}', '`prompt` must be text, got ["a"]'),
    ("p.jsonl", '{"messages": "Hi"}', "`messages` must be a list of objects with a role"),
    ("p.jsonl", line(token_ids=[1]), "just one of prompt, messages, token_ids"),
    ("p.jsonl", line(id=float("nan")), "`id` must be valid JSON, got NaN"),
    ("p.jsonl", line(temperature=-1), "Line 1 of p.jsonl: `temperature` must be a finite number"),
    ("p.jsonl", line(max_tokens=0), "`max_tokens` must be 1 or more, got 0"),
    ("p.jsonl", line(max_tokens=True), "`max_tokens` must be an integer"),
    ("p.jsonl", line(max_tokens=1, max_new_tokens=2), "`max_tokens` and `max_new_tokens` mean the same"),
    ("p.jsonl", line(echo=True), "Line 1 of p.jsonl: the option `echo` is not supported, got true"),
    ("p.jsonl", line(n=0), "Line 1 of p.jsonl: `n` must be an integer of 1 or more, got 0"),
    ("p.jsonl", f"{line()}\n{line(n=10**6)}", "Line 2 of p.jsonl: with `n`, the job goes past the limit"),
    ("p.jsonl", line(presence_penalty=3), "`presence_penalty` must be from -2 to 2, got 3"),
    ("p.jsonl", line(min_p=float("nan")), "`min_p` must be from 0 to 1, got nan"),
    ("p.jsonl", line(min_tokens=3, max_tokens=2), "`min_tokens` must be at most `max_tokens`, which is 2"),
    ("p.jsonl", line(logprobs=21), "`logprobs` must be at most 20, got 21"),
    ("p.jsonl", line(logprobs=False, top_logprobs=2), "`top_logprobs` and `logprobs` mean the same"),
    ("p.jsonl", line(prompt_logprobs=-1), "`prompt_logprobs` must be true, false or a count, got -1"),
    ("p.jsonl", line(logit_bias={"the": 1}), "`logit_bias` must be an object from token ids to numbers"),
    ("p.jsonl", line(logit_bias={"1": 1, "01": 2}), 'numbers below inf, got {"1": 1, "01": 2}'),
    ("p.jsonl", line(stop_token_ids=[-1]), "`stop_token_ids` must be a list of token ids, got [-1]"),
    ("p.csv", "prompt,json_schema\nHi,s.json", "Line 2 of p.csv: `json_schema` must be an object, in JSON"),
    ("p.jsonl", line(response_format={"type": "json_schema"}), "`response_format` must be of the type"),
    ("p.jsonl", line(structured_outputs={"choice": ["a"]}), "`structured_outputs` must be an object with"),
    ("p.jsonl", line(guided_json={"a": 1}, regex="a"), "Pass `guided_json` or `regex`, got both"),
    ("p.jsonl", line(sampling_params={"seed": 1}), "`sampling_params` is not supported"),
    ("p.jsonl", '{"token_ids": [1], "system": "a"}', "`system` is for the chat template"),
    ("p.jsonl", json.dumps({"messages": [SYSTEM], "system": "a"}), "starts with another system message"),
    ("p.jsonl", f'{line()}\n{{"x": {"[" * 200}{"]" * 200}}}', "Line 2 of p.jsonl: JSON lists and objects"),
    ("p.json", "[" * 200_000, "Item 1 (line 1) of p.json: JSON lists and objects may be nested at most 100"),
    ("p.csv", "prompt,tools\nHi," + "[" * 200_000, "Line 2 of p.csv: JSON lists and objects may be nested"),
]


@pytest.mark.parametrize(("name", "content", "text"), REFUSALS, ids=[text for *_, text in REFUSALS])
def test_a_bad_file_is_refused_before_the_model_loads(cli, tmp_path, monkeypatch, name, content, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert_one_error_line(*cli("generate", "--model", "./nowhere", "--prompts-file", name), text)


@pytest.mark.parametrize(
    ("limit", "text"),
    [
        ("prompts_file.MAX_PROMPTS", "10 prompts"),
        ("text_input.MAX_FILE_LINES", "10 lines"),
        ("text_input.MAX_FILE_CHARACTERS", "10 characters"),
    ],
)
def test_a_file_past_a_limit_is_refused(read, monkeypatch, limit, text):
    monkeypatch.setattr(f"infiniops_jax.cli.{limit}", 10)
    with pytest.raises(ValueError, match=f"p.txt is past the limit of .*{text}"):
        read("p.txt", "y\n" * 11)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on address space")
def test_an_endless_prompt_is_refused_under_a_cap_on_memory_and_time(tmp_path):
    script = r"""
import io, resource, sys, time
from infiniops_jax.cli import main

class Endless(io.RawIOBase):
    def __init__(self, start):
        self.start = start
    def readable(self):
        return True
    def readinto(self, buffer):
        buffer[:], self.start = self.start.ljust(len(buffer), b"x"), b""
        return len(buffer)

used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 190_000_000,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 20,) * 2)
for flags, start in [
    ([], b"ok\n"),
    (["--format", "jsonl"], b'"ok"\n{"prompt": "'),
    (["--format", "json"], b'[\n"'),
    (["--format", "csv"], b"prompt\n"),
]:
    sys.stdin = io.TextIOWrapper(io.BufferedReader(Endless(start)))
    assert main(["generate", "--prompts-file", "-", *flags]) == 1
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    places = "Line 2", "Line 2", "Item 1 (line 2)", "Line 2"
    assert done.stderr.splitlines()[-4:] == [
        f"infiniops-jax: error: {place} of stdin: it is longer than the limit of 20,000,000 characters."
        for place in places
    ]
