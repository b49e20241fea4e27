"""New processes that start with torch and JAX imported, which would take them seconds.

Nothing of unifreeze is imported in them. They share one seed for hashes, which is not pytest's.
"""

import gc
import multiprocessing
import os
import runpy
import sys
from contextlib import ExitStack

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    ["torch._dynamo", "transformers.trainer", "lightning", "flax.nnx", "optax"]
)
_TIME_OUT = 600


def _as_main(script, arguments, folder, environment, log):
    gc.freeze()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for stream, suffix in ((sys.stdout, ".out"), (sys.stderr, ".err")):
        with log.with_suffix(suffix).open("w") as file:
            os.dup2(file.fileno(), stream.fileno())
        stream.reconfigure(encoding="utf-8")
    assert "unifreeze" not in sys.modules
    sys.argv[1:] = map(str, arguments)
    runpy.run_path(str(script), run_name="__main__")


def run(script, *arguments, folder, environments=({},), servers=()):
    """Runs a script in `folder`, once for each environment and all at once. Gives their outputs.

    `servers` are the environments of further processes, which are ended when the others are done.
    """
    everyone = [*environments, *servers]
    logs = [folder / f"process-{number}" for number in range(len(everyone))]
    with ExitStack() as stack:
        processes = []
        for own, log in zip(everyone, logs, strict=True):
            given = script, arguments, folder, os.environ | own, log
            processes.append(process := _SERVER.Process(target=_as_main, args=given))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        del logs[len(environments) :]
        for process, log in zip(processes, logs, strict=False):
            process.join(_TIME_OUT)
            assert process.exitcode == 0, log.with_suffix(".err").read_text(encoding="utf-8")
    return [log.with_suffix(".out").read_text(encoding="utf-8") for log in logs]


def output_of(code, *arguments, folder):
    script = folder / "script.py"
    script.write_text(code, encoding="utf-8")
    return run(script, *arguments, folder=folder)[0]
