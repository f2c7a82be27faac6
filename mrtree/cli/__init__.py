"""The command line. `app` lists the commands; each is a function in one of the other modules.

Every spawned worker imports the `mrtree` script again, and so this module: it must import nothing.
"""


def main() -> None:
    import gc
    import os
    import sys

    # An inline job runs here, and must iterate its sets in the order that a worker would.
    if {"inline", "--engine=inline"} & set(sys.argv) and os.environ.get("PYTHONHASHSEED") != "0":
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONHASHSEED": "0"})
    gc.set_threshold(100_000, 50, 100)  # manifests and blocks are many objects, and have no cycles

    from mrtree.cli.app import app

    app(prog_name="mrtree")
