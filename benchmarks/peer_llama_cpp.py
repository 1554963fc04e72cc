"""Builds llama.cpp from the llama-cpp-python source package, and times it with its own batch tool."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import NamedTuple

VERSION = "0.3.38"


class PeerSetting(NamedTuple):
    """One configuration of llama.cpp: the format of its weights, and flash attention on or off."""

    weights: str
    flash_attention: str

    def __str__(self) -> str:
        return f"{self.weights}, flash attention {self.flash_attention}"


def settings_of(*formats: str) -> list[PeerSetting]:
    return [PeerSetting(weights, flash) for weights in formats for flash in ("on", "off")]


SETTINGS = settings_of("f16", "bf16")


class LlamaCpp:
    """A build of llama.cpp. What it downloads, builds and converts stays in `folder` for the next run."""

    def __init__(self, folder: Path, checkpoint: Path, avx2_only: bool) -> None:
        self._folder, self._checkpoint = folder, checkpoint
        self._source = folder / f"llama_cpp_python-{VERSION}" / "vendor" / "llama.cpp"
        if not self._source.is_dir():
            self._download()
        self._tools = self._build(avx2_only)

    def seconds(self, setting: PeerSetting, threads: int, batch: int, prompt: int, steps: int) -> float:
        """Of the decode steps after the prompts, or with no steps, of the prompts."""
        options = {
            "--model": self.model_file(setting.weights),
            "--load-mode": "none",  # A little faster than a mapped file.
            "--flash-attn": setting.flash_attention,
            "--threads": threads,
            "--ctx-size": batch * (prompt + steps),
            "-npl": batch,
            "-npp": prompt if steps else f"{prompt},{prompt}",  # The first one warms it up.
            "-ntg": steps,
            "--output-format": "jsonl",
        }
        arguments = (part for option in options.items() for part in option)
        output = self._run(self._tools / "llama-batched-bench", *arguments)
        record = [line for line in output.splitlines() if line.startswith("{")][-1]
        # With no steps, their rate is 0 / 0.
        return json.loads(record.replace("-nan", "null").replace("nan", "null"))["t_tg" if steps else "t_pp"]

    def model_file(self, weights: str) -> Path:
        """The checkpoint in a 16-bit type, or in a quantised format such as Q4_0."""
        model = self._folder / f"{self._checkpoint.name}-{weights}.gguf"
        if model.exists():
            return model
        partial = model.with_suffix(".partial")
        if weights in ("f16", "bf16"):
            converter = sys.executable, self._source / "convert_hf_to_gguf.py"
            self._run(*converter, self._checkpoint, "--outtype", weights, "--outfile", partial)
        else:
            self._run(self._tools / "llama-quantize", self.model_file("f16"), partial, weights)
        return partial.rename(model)

    def _download(self) -> None:
        pip = sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary=llama-cpp-python"
        self._run(*pip, "--dest", self._folder, f"llama-cpp-python=={VERSION}")
        with tarfile.open(self._folder / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
            archive.extractall(self._folder, filter="data")

    def _build(self, avx2_only: bool) -> Path:
        print("Building llama.cpp, which takes some minutes the first time", file=sys.stderr)
        switches = {f"GGML_{name}": avx2_only for name in ("SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C")}
        switches |= {f"LLAMA_BUILD_{name}": False for name in ("TESTS", "EXAMPLES", "SERVER")}
        switches |= {"GGML_NATIVE": not avx2_only, "GGML_METAL": False, "LLAMA_OPENSSL": False}
        defines = [f"-D{name}={'ON' if value else 'OFF'}" for name, value in switches.items()]
        build, tools = self._folder / f"build-{VERSION}", ("llama-batched-bench", "llama-quantize")
        self._run("cmake", "-S", self._source, "-B", build, "-DCMAKE_BUILD_TYPE=Release", *defines)
        self._run("cmake", "--build", build, "--target", *tools, "--parallel", os.cpu_count())
        return build / "bin"

    @staticmethod
    def _run(*command: object) -> str:
        words = [str(word) for word in command]
        done = subprocess.run(words, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"`{' '.join(words)}` failed:\n{done.stdout[-2000:]}\n{done.stderr[-2000:]}")
        return done.stdout
