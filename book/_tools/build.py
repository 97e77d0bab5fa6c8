"""Execute every notebook and build the site, with warnings as errors."""

import argparse
import shutil
import sys
from pathlib import Path
from unittest import mock

from jupyter_book.sphinx import build_sphinx

from . import LINKED, ROOT
from .kernel import SocketFileManager, own_kernel


def build(out: Path, page: Path | None = None, source: Path = ROOT) -> bool:
    """Build `out`/html from the whole book, or from one `page`. Return whether all went well."""
    # Leftovers would hide a removed page or a stale output.
    for name in ("html", ".doctrees", "jupyter_execute", LINKED):
        shutil.rmtree(out / name, ignore_errors=True)
    overrides = {
        "external_toc_path": (source / "_toc.yml").as_posix(),
        "latex_individualpages": False,
        "nitpicky": True,
        "only_page": page.relative_to(source).with_suffix("").as_posix() if page else "",
    }
    # myst-nb has no setting for the manager, and takes this one.
    with own_kernel(), mock.patch("jupyter_client.AsyncKernelManager", SocketFileManager):
        status = build_sphinx(
            source,
            out / "html",
            noconfig=True,
            path_config=ROOT / "_config.yml",
            confoverrides=overrides,
            filenames=[str(page)] if page else None,
            quiet=page is not None,
            freshenv=True,
            warningiserror=True,
            keep_going=True,
        )
    if status == 0 and page is None:
        # For make, which builds again if a page is newer.
        (out / "html" / ".built").touch()
    return status == 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m book._tools.build", description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "_build")
    parser.add_argument("--source", type=Path, default=ROOT, help="the folder of _toc.yml")
    args = parser.parse_args()
    out = args.out.resolve()
    if not build(out, source=args.source.resolve()):
        print("\nThe book did not build: see the warnings above.", file=sys.stderr)
        return 1
    print(f"\nThe book is built. Open {(out / 'html' / 'index.html').as_uri()}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
