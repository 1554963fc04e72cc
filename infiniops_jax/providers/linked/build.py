"""The build's use of the resolver: `python -m linked.build METADATA RECORD [PRUNED_OPERATOR...]`.

It prints one JSON object for CMake, and writes the record that is installed beside the adapter.
"""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .errors import LinkError
from .metadata import read_metadata
from .resolver import resolve


def _search_path() -> list[str]:
    """This process's, then those of the environment that an isolated build hides from it.

    pip isolates through environment variables, which `-E` ignores, or in an environment of its own.
    """
    pythons = [sys.executable]
    if (active := Path(os.environ.get("VIRTUAL_ENV", os.devnull), "bin/python")).exists():
        pythons.append(str(active))
    folders, code = list(sys.path), "import json, sys; print(json.dumps(sys.path))"
    for python in pythons:
        folders += json.loads(subprocess.check_output([python, "-EP", "-c", code]).splitlines()[-1])
    return folders


def configure(metadata_path: Path, record: Path, pruned: list[str]) -> dict[str, Any]:
    """Empty if every operator that uses the library is pruned."""
    metadata = read_metadata(metadata_path)
    if not (operators := [name for name in metadata.signatures if name not in pruned]):
        return {}
    try:
        found = resolve(metadata, operators, search_path=_search_path())
    except LinkError as error:
        return {"error": str(error)}
    record.write_text(json.dumps({"operators": operators, "target": asdict(found.target)}))
    return {
        "resolved": f"{', '.join(found.symbols)} in {found.library}, on {found.runtime}",
        "warning": ". ".join(f"{name} cannot run: {problem}" for name, problem in found.problems.items()),
        "runtime_folder": str(found.runtime.path.parent),
        "cxx11_abi": found.target.cxx11_abi,
    }


if __name__ == "__main__":
    try:
        print(json.dumps(configure(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])))
    except LinkError as error:  # The metadata is ours, so a fault in it stops every build.
        sys.exit(str(error))
