"""5,000 requests to the command, in a process of its own so that its memory can be watched."""

import signal

from infiniops_jax.llama import LLM
from support.checkpoints import write_checkpoint
from support.servers import PATIENCE, command, wait_until
from support.traffic import Traffic

ROUNDS, REQUESTS = 10, 500
# From the second round on. Keeping 1 KiB for each of the other 4,000 requests would reach it.
MOST_GROWTH = 4000 * 1024


def test_a_soak_loses_no_request_leaks_no_page_and_keeps_memory_flat(tmp_path):
    folder = write_checkpoint(tmp_path / "model")
    flags = "--model", folder, "--max-num-seqs=8", "--max-model-len=512", "--kv-cache-tokens=1024"
    with command(*flags) as (process, endpoint):
        traffic = Traffic(endpoint, LLM(folder))
        wait_until(lambda: endpoint.call("/health")[0] == 200)
        memory, files = [], []
        for start in range(0, ROUNDS * REQUESTS, REQUESTS):
            kinds, metrics = traffic.run(range(start, start + REQUESTS)), endpoint.metrics()
            memory.append(metrics["process_resident_memory_bytes"])
            files.append(metrics["process_open_fds"])
            print(dict(kinds), f"{memory[-1] / 2**20:.1f} MiB, {files[-1]:.0f} open files")
        print({name: value for name, value in metrics.items() if "_total" in name})
        process.send_signal(signal.SIGTERM)
        assert process.wait(PATIENCE) == 0
        assert "Traceback" not in process.stderr.read()
    assert memory[-1] - memory[1] < MOST_GROWTH
    assert min(files[-3:]) <= files[0] + 2
    assert metrics['finished_requests_total{reason="abort"}'] > ROUNDS
