"""Starting Python programs without paying for imports, which take six seconds in every process that trains.

A template is a process that has imported torch, numba and fastload, and does nothing but fork. It forks twice, and the
process in the middle exits. Whoever asked is a subreaper at that moment, so the new process becomes its real child,
with a real exit status. That works only for the template's ancestors, so each program gets a template of its own, from
which it starts its ranks and its other Python programs.

Forked programs share one hash seed, find everything imported, and exit without taking the interpreter apart. Where
that matters, start a fresh process.
"""

import atexit
import ctypes
import fcntl
import gc
import importlib
import json
import multiprocessing.util
import os
import pkgutil
import re
import resource
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import types
from pathlib import Path

from tests import garbage

# Libraries read these variables as they load, so each set of values has its own template.
READ_AT_IMPORT = re.compile(r"LANG|LC_|LD_|NUMBA_|OMP_|PYTHON|STAND_IN_LAGS|(TORCH|TRITON)(?!.*_CACHE_DIR)")
NAME = "template"  # This is a template's name in the list of processes.
SERVER_VARIABLE = "FASTLOAD_FORK_SERVER"  # It is set while a launcher starts the server from which it forks its ranks.
LIBRARIES = ("torch._dynamo", "pytest")
PACKAGES = ("api", "cli", "cluster", "diagnosis", "evaluation", "inference", "jobs", "methods", "runs", "training")

_PR_SET_CHILD_SUBREAPER, _CLONE_NEWNS, _MS_BIND, _MS_REC_SLAVE, _MNT_DETACH = 36, 0x20000, 0x1000, 0x84000, 2
_templates = {}  # This has a connection for each set of values.
_asking = threading.Lock()
_spawn_fresh = multiprocessing.util.spawnv_passfds


class Popen(subprocess.Popen):
    """Forks `python SCRIPT`, `python -m` and `python -c`, also behind `env`, `setsid`, `prlimit` and `ip netns exec`.

    Any other command runs as usual.
    """

    def _execute_child(self, command, *options):
        """The options are those of `subprocess.Popen._execute_child`, in its order."""
        descriptors, cwd, environment, ends = *options[3:6], options[9:15]
        request = _parse(list(map(os.fsdecode, command)), dict(os.environ if environment is None else environment))
        if request is None or descriptors:
            return super()._execute_child(command, *options)
        request = {"has_own_session": options[-2], "has_own_group": options[-1] == 0} | request
        stdin, _, _, stdout, _, stderr = ends
        streams = {number: number if end == -1 else end for number, end in enumerate((stdin, stdout, stderr))}
        self.pid, self._child_created = _fork(request, cwd, streams), True
        self._close_pipe_fds(*ends)


def fork_ranks():
    """Makes multiprocessing start its processes, and its own fork server, from a template, in this process."""

    def spawn(executable, command, descriptors):
        environment = dict(os.environ)
        if server := environment.get(SERVER_VARIABLE):  # The variables for its search path would need a new template.
            environment |= json.loads(server)["environment"]
        request = _parse(list(map(os.fsdecode, command)), {k: v for k, v in environment.items() if v is not None})
        if request is None or not (server or command[-1] == "--multiprocessing-fork"):
            return _spawn_fresh(executable, command, descriptors)
        if server:
            request["arguments"][1] = f"import sys; sys.path[:] = {sys.path!r}; {request['arguments'][1]}"
        return _fork(request | {"is_rank": True}, None, {number: number for number in (0, 1, 2, *descriptors)})

    multiprocessing.util.spawnv_passfds = spawn


def _parse(command, environment):
    request = {"environment": environment}
    while True:
        match command:
            case ["ip", "netns", "exec", name, *command]:
                request["network"] = name
            case ["setsid", *command]:
                request["has_own_session"] = True
            case ["prlimit", limit, *command] if limit.startswith("--fsize="):
                request["largest_file"] = int(limit.removeprefix("--fsize="))
            case ["env", assignment, *rest] if "=" in assignment:
                environment.update([assignment.split("=", 1)])
                command = ["env", *rest]
            case ["env", *command]:
                pass
            case [sys.executable, "-B", *rest]:  # multiprocessing passes PYTHONDONTWRITEBYTECODE on as this flag.
                command = [sys.executable, *rest]
            case [sys.executable, first, *_] if first in ("-c", "-m") or not first.startswith("-"):
                return request | {"arguments": command[1:]}
            case _:
                return None


def _key(environment):
    return frozenset(item for item in environment.items() if READ_AT_IMPORT.match(item[0]))


def _fork(request, cwd, descriptors):
    """Returns the process's id. `descriptors` maps its numbers to this process's."""
    inherited = {
        "cwd": str(Path(cwd or ".").resolve()),
        "cpus": list(os.sched_getaffinity(0)),
        "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "ignored": [number for number in signal.valid_signals() if signal.getsignal(number) is signal.SIG_IGN],
        "descriptors": list(descriptors),
    }
    with _asking:
        if (key := _key(request["environment"])) not in _templates:
            _templates[key] = _start_template(request["environment"])
        _call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            socket.send_fds(_templates[key], [json.dumps(request | inherited).encode()], list(descriptors.values()))
            return int(_templates[key].recv(32))
        except BaseException:  # An answer may still come, and must not pass for the next one.
            _templates.pop(key).close()
            raise
        finally:
            _call("prctl", _PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def _start_template(environment):
    """It ends when its connection closes."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-c", f"from {__name__} import main; main({theirs.fileno()})"]
        root = Path(__file__).parents[1]
        environment = {name: value for name, value in environment.items() if name != SERVER_VARIABLE}
        subprocess.Popen(command, cwd=root, env=environment, pass_fds=[theirs.fileno()]).returncode = 0
    return ours


def main(descriptor):
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # Signals to a process group spare templates.
    Path("/proc/self/comm").write_text(NAME)
    gc.set_threshold(garbage.NEW_OBJECTS_PER_COLLECTION)
    _import_everything()
    gc.freeze()  # Otherwise each collection would copy all of the template's pages.
    request, received = _serve(socket.socket(fileno=descriptor))
    while True:
        _settle(request)
        if request.get("is_rank"):
            break
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork():
            theirs.close()
            _templates[_key(request["environment"])] = ours
            break
        ours.close()
        for number in received:
            os.close(number)
        request, received = _serve(theirs)
    _inherit(request, received)
    fork_ranks()
    subprocess.Popen = Popen
    _exit_after(request["arguments"])


def _import_everything():
    import numba.core.registry

    import fastload

    for name in LIBRARIES:
        importlib.import_module(name)
    for name in fastload.__all__:
        getattr(fastload, name)
    for name in PACKAGES:
        package = importlib.import_module(f"fastload.{name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    del sys.modules["fastload.cluster.supervision.fork_server"]  # A launcher's fork server works by importing this.
    numba.core.registry.cpu_target.target_context.refresh()
    assert threading.active_count() == 1, "A thread that starts on import would be missing after a fork."


def _serve(connection):
    """Returns only in a new process, with the request for it and its descriptors."""
    with connection:
        while True:
            message, received, _, _ = socket.recv_fds(connection, 1 << 20, 253)
            if not message:
                os._exit(0)
            reader, writer = os.pipe()
            if (middle := os.fork()) == 0:
                middle = os.getpid()
                if pid := os.fork():
                    os.write(writer, b"%d" % pid)
                    os._exit(0)
                os.close(reader)
                os.close(writer)
                while os.getppid() == middle:
                    time.sleep(0.001)
                return json.loads(message), received
            os.waitpid(middle, 0)
            connection.send(os.read(reader, 32))
            for number in (reader, writer, *received):
                os.close(number)


def _settle(request):
    """Gives this process the session, the limit and the network that its own template must have too."""
    if request.get("has_own_session"):
        os.setsid()
    if request.get("has_own_group"):
        os.setpgid(0, 0)
    if largest := request.get("largest_file"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest, largest))
    if name := request.get("network"):  # `ip netns exec` does the same. /sys then shows that network's devices.
        with Path("/run/netns", name).open() as namespace:
            _call("setns", namespace.fileno(), 0)
        _call("unshare", _CLONE_NEWNS)
        _call("mount", b"", b"/", b"none", _MS_REC_SLAVE, None)
        _call("umount2", b"/sys", _MNT_DETACH)
        _call("mount", name.encode(), b"/sys", b"sysfs", 0, None)
        for path in Path("/etc/netns", name).glob("*"):
            _call("mount", bytes(path), f"/etc/{path.name}".encode(), b"none", _MS_BIND, None)


def _inherit(request, received):
    """Takes on what a fresh process would have from its parent, and draws its own random seeds."""
    import numpy
    import torch

    # A received descriptor may have a number that another one is to get, so they all move out of the way first.
    moved = [fcntl.fcntl(number, fcntl.F_DUPFD, max(request["descriptors"]) + 1) for number in received]
    for number in received:
        os.close(number)
    for number, target in zip(moved, request["descriptors"], strict=True):
        os.dup2(number, target)
        os.close(number)
    Path("/proc/self/comm").write_text("python")
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["environment"])
    os.sched_setaffinity(0, request["cpus"])
    tempfile.tempdir = None
    numpy.random.seed()
    torch.default_generator.seed()
    for number in request["ignored"]:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, request["blocked"])


def _exit_after(arguments):
    """Exits as the interpreter does, but for freeing every module, which takes a second."""
    try:
        _run(*arguments)
        status = 0
    except SystemExit as ending:
        if not isinstance(ending.code, int | None):
            raise
        status = ending.code or 0
    except Exception:
        sys.excepthook(*sys.exc_info())
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _run(first, *rest):
    """Does what the interpreter does with these arguments."""
    sys.modules["__main__"] = module = types.ModuleType("__main__")
    if first == "-m":
        sys.argv, sys.path[0] = [first, *rest[1:]], str(Path.cwd())
        runpy._run_module_as_main(rest[0])
    elif first == "-c":
        sys.argv, sys.path[0] = [first, *rest[1:]], ""
        exec(rest[0], vars(module))
    else:
        script = Path(first).absolute()
        sys.argv, sys.path[0], module.__file__ = [first, *rest], str(script.parent), str(script)
        exec(compile(script.read_bytes(), script, "exec"), vars(module))


def _call(function, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
