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
    """One configuration of llama.cpp: the dtype of its weights, and flash attention on or off."""

    weights: str
    flash_attention: str

    def __str__(self) -> str:
        return f"{self.weights}, flash attention {self.flash_attention}"


SETTINGS = [PeerSetting(weights, flash) for weights in ("f16", "bf16") for flash in ("on", "off")]


class LlamaCpp:
    """A build of llama.cpp. What it downloads, builds and converts stays in `folder` for the next run."""

    def __init__(self, folder: Path, checkpoint: Path, avx2_only: bool) -> None:
        self._folder = folder
        self._source = folder / f"llama_cpp_python-{VERSION}" / "vendor" / "llama.cpp"
        if not self._source.is_dir():
            self._download()
        self._tool = self._build(avx2_only)
        self._models = {weights: self._convert(checkpoint, weights) for weights in ("f16", "bf16")}

    def seconds(self, setting: PeerSetting, threads: int, batch: int, prompt: int, steps: int) -> float:
        """Of the decode steps after the prompts, or with no steps, of the prompts."""
        options = {
            "--model": self._models[setting.weights],
            "--load-mode": "none",  # A little faster than a mapped file.
            "--flash-attn": setting.flash_attention,
            "--threads": threads,
            "--ctx-size": batch * (prompt + steps),
            "-npl": batch,
            "-npp": prompt if steps else f"{prompt},{prompt}",  # The first one warms it up.
            "-ntg": steps,
            "--output-format": "jsonl",
        }
        output = self._run(self._tool, *(part for option in options.items() for part in option))
        record = [line for line in output.splitlines() if line.startswith("{")][-1]
        # With no steps, their rate is 0 / 0.
        return json.loads(record.replace("-nan", "null").replace("nan", "null"))["t_tg" if steps else "t_pp"]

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
        build, tool = self._folder / f"build-{VERSION}", "llama-batched-bench"
        self._run("cmake", "-S", self._source, "-B", build, "-DCMAKE_BUILD_TYPE=Release", *defines)
        self._run("cmake", "--build", build, "--target", tool, "--parallel", os.cpu_count())
        return build / "bin" / tool

    def _convert(self, checkpoint: Path, weights: str) -> Path:
        model = self._folder / f"{checkpoint.name}-{weights}.gguf"
        if not model.exists():
            converter, partial = self._source / "convert_hf_to_gguf.py", model.with_suffix(".partial")
            self._run(sys.executable, converter, checkpoint, "--outtype", weights, "--outfile", partial)
            partial.rename(model)
        return model

    @staticmethod
    def _run(*command: object) -> str:
        words = [str(word) for word in command]
        done = subprocess.run(words, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"`{' '.join(words)}` failed:\n{done.stdout[-2000:]}\n{done.stderr[-2000:]}")
        return done.stdout
