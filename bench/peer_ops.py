"""Compiles the peers' CPU optimizers side by side. PyTorch keeps them for later processes.

run.py does this when a table needs them, so that no row's set-up includes it. Run this file to
have it done ahead, for instance while twinmem is being built.
"""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Collection

#: For each package, the statements that make it compile.
STATEMENTS = {
    "deepspeed": [
        "from deepspeed.ops.op_builder import CPUAdamBuilder as B; B().load()",
        "from deepspeed.ops.op_builder.cpu import ReflowCPUAdamBuilder as B; B().load()",
    ],
    "roundpipe": ["import roundpipe, torch; roundpipe.optim.Adam([torch.zeros(1)])"],
}


def compile_for(packages: Collection[str]) -> bool:
    """Whether all went well. If not, the rows that need an op will record the error."""
    processes = [
        subprocess.Popen([sys.executable, "-c", statement], stdout=subprocess.DEVNULL)
        for package in packages
        for statement in STATEMENTS.get(package, [])
    ]
    statuses = [process.wait() for process in processes]
    return not any(statuses)


if __name__ == "__main__":
    sys.exit(not compile_for(STATEMENTS))
