"""The process entry point: signal handlers and standard streams, around `cli.main.main`."""

import gc
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from types import FrameType
from typing import NoReturn


def run_process() -> NoReturn:
    """Run the command in `sys.argv`, and exit with its status."""
    # A KeyboardInterrupt inside an import or an exit hook would print a traceback.
    _set_signal_handler(signal.SIGINT, _exit_immediately)
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # its file descriptor was closed, as by `>&-`
            setattr(sys, name, open(os.devnull, "r" if name == "stdin" else "w"))  # noqa: SIM115
    gc.disable()  # Imports allocate many objects and free almost none, so collections during them are wasted.
    # Idle BLAS threads spin for 2^26 cycles by default, which takes cores from native code and from workers.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    _import_lark_lazily()
    from cogspec.cli.commands.base import ExitStatus, Terminated
    from cogspec.cli.main import main
    from cogspec.ir.resource_limits import retain_freed_memory

    retain_freed_memory()
    gc.freeze()
    gc.set_threshold(50_000)  # a short run then ends before its first collection
    gc.enable()

    def raise_terminated(signal_number: int, _: FrameType | None) -> NoReturn:
        raise Terminated(128 + signal_number)

    status: int = ExitStatus.INTERRUPTED
    try:
        _set_signal_handler(signal.SIGTERM, raise_terminated)
        _set_signal_handler(signal.SIGINT, signal.default_int_handler)
        status = main()
        _set_signal_handler(signal.SIGINT, _exit_immediately)
    except KeyboardInterrupt:
        _set_signal_handler(signal.SIGINT, _exit_immediately)
    finally:
        _discard_unwritable_output()
    gc.freeze()  # skips the final garbage collection, which is a tenth of a short run
    sys.exit(status)


def _import_lark_lazily() -> None:
    """Import Lark with its own imports lazy: a cached LALR parser needs neither its other parsers nor `tempfile`.

    The import mode is process-wide, so only the entry point may change it.
    """
    mode = sys.get_lazy_imports()
    sys.set_lazy_imports("all")
    try:
        for name in ("lark.lark", "lark.load_grammar", "lark.parser_frontends"):
            import_module(name)
    finally:
        sys.set_lazy_imports(mode)


def _set_signal_handler(signal_number: int, handler: signal._HANDLER) -> None:
    """Install `handler`, unless the parent process ignores the signal, as for a shell's background job."""
    if signal.getsignal(signal_number) != signal.SIG_IGN:
        signal.signal(signal_number, handler)


def _exit_immediately(signal_number: int, _: FrameType | None) -> NoReturn:
    with suppress(OSError):
        os.write(2, b"Interrupted.\n")
    os._exit(128 + signal_number)


def _discard_unwritable_output() -> None:
    """Redirect a stream that can't be flushed to the null device, as Python flushes it again at exit."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


if __name__ == "__main__":
    run_process()
