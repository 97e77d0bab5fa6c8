"""How the book's Jupyter kernels start: with this interpreter and this checkout, and no ports."""

import json
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jupyter_client.manager import AsyncKernelManager

from . import ROOT


class SocketFileManager(AsyncKernelManager):
    """Jupyter picks a kernel's TCP ports before it starts, and another may take them meanwhile."""

    def __init__(self, **settings: Any) -> None:
        stem = Path(tempfile.gettempdir(), f"kernel-{secrets.token_hex(6)}")
        super().__init__(transport="ipc", ip=str(stem), **settings)


@contextmanager
def own_kernel() -> Iterator[None]:
    """Shadow any `python3` kernel that the user has installed for another environment."""
    # Absolute, because kernels start in another directory.
    inherited = [os.path.abspath(p) for p in os.getenv("PYTHONPATH", "").split(os.pathsep) if p]
    # Each kernel would otherwise warn that its loopback connection is not encrypted.
    quiet = "--IPKernelApp.log_level=ERROR"
    spec = {
        "argv": [sys.executable, "-m", "ipykernel_launcher", quiet, "-f", "{connection_file}"],
        "display_name": "Python 3",
        "language": "python",
        "env": {"PYTHONPATH": os.pathsep.join([str(ROOT), *inherited])},
    }
    before = os.getenv("JUPYTER_PATH")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernels", "python3", "kernel.json")
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(spec))
        os.environ["JUPYTER_PATH"] = folder + (os.pathsep + before if before else "")
        try:
            yield
        finally:
            if before is None:
                del os.environ["JUPYTER_PATH"]
            else:
                os.environ["JUPYTER_PATH"] = before
