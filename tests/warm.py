"""Programs in processes of their own, forked from a server that has already imported torch.

That saves seconds for each. A test of start-up, exit, Ctrl-C or hash seeds needs a new interpreter
instead, from `plain.start`. This module imports little, since each of its processes imports it.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import textwrap
import types

from tabload.workers.process.start import start_helpers

_TORCHRUN = """
import {imports}
from torch.distributed.run import main
torch.set_num_threads(1)
main(["--start-method=fork", "--run-path", *sys.argv[1:]])
"""


def torchrun(*arguments, imports=(), **options):
    """The real torchrun. It forks its ranks too, so they share these `imports`."""
    code = _TORCHRUN.format(imports=", ".join(["sys", "torch", *imports]))
    return Program(code, *arguments, **options)


class Program:
    """Like `Popen(["python", "-c", code, *arguments])`, with text pipes. `env` adds variables."""

    def __init__(self, code, *arguments, env=(), cwd="."):
        context = multiprocessing.get_context("forkserver")
        start_helpers(context)  # the server that tabload's own workers come from
        (their_in, our_in), (our_out, their_out) = context.Pipe(False), context.Pipe(False)
        self._errors = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        setting = os.environ | dict(env), cwd, their_in, their_out, self._errors.name
        argv = ["-c", *map(str, arguments)]
        self._process = context.Process(target=_run, args=(textwrap.dedent(code), argv, *setting))
        self._process.daemon = True  # or pytest would wait for one that a failed test has left
        with their_in, our_in, our_out, their_out:
            self._process.start()
            self.stdin = os.fdopen(os.dup(our_in.fileno()), "w")
            self.stdout = os.fdopen(os.dup(our_out.fileno()))
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def send_signal(self, number):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def communicate(self):
        with self:
            self.stdin.close()
            out = self.stdout.read()
            self._process.join()
            return out, self._errors.read()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """If it is still running, it ends here, with every process that it started."""
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self.kill()
        self._process.join()
        for file in (self.stdin, self.stdout, self._errors):
            file.close()


def _run(code, argv, env, cwd, stdin, stdout, errors):
    os.setpgid(0, 0)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    with stdin, stdout, open(errors, "a") as stderr:
        for number, file in enumerate((stdin, stdout, stderr)):
            os.dup2(file.fileno(), number)
    sys.stdin, sys.argv = os.fdopen(0, closefd=False), argv
    multiprocessing.current_process().daemon = False
    multiprocessing.set_start_method(None, force=True)
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    exec(code, vars(main))
