"""The server benchmark's baseline, as a program: the same requests in one call of `LLM.generate`."""

import json
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from engine_work import Record, require_lengths
from server_work import WORKLOADS, Setup
from serving import logged_compiles

from infiniops_jax.llama import LLM


def _run(llm: LLM, new_tokens: int, sampling: dict[str, Any], prompts: list[list[int]]) -> Record:
    before = llm.stats()
    with logged_compiles() as compiles:
        start, cpu_start = time.perf_counter(), time.process_time()
        results = llm.generate(prompts, max_new_tokens=new_tokens, ignore_eos=True, **sampling)
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    require_lengths([result.token_ids for result in results], len(prompts), new_tokens)
    return {
        "tokens_per_s": len(prompts) * new_tokens / seconds,
        "seconds": seconds,
        "cores": cpu_seconds / seconds,
        "compiles": len(compiles),
        "prefix_cache_hits": llm.stats().prefix_cache_hits - before.prefix_cache_hits,
        "preemptions": llm.stats().preemptions - before.preemptions,
    }


def main(setup_json: str, output: str) -> None:
    setup = Setup(**json.loads(setup_json))
    llm = LLM(
        setup.folder,
        tokenizer=setup.folder,
        load_format="dummy",
        max_num_seqs=setup.clients,
        kv_cache_tokens=setup.kv_cache_tokens,
    )
    assert llm.tokenizer
    llm.tokenizer.decode(range(llm.model.vocab_size))  # As the server does when it warms up.
    records = [
        setup.measure("generate", name, partial(_run, llm, setup.new_tokens, WORKLOADS[name].sampling))
        for name in setup.workloads
    ]
    Path(output).write_text(json.dumps(records))


if __name__ == "__main__":
    main(*sys.argv[1:])
