"""Turns LLVM IR text into executable code in this process."""

import functools
import os
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm

from cogspec.ir.types import Array

_COMPILER_LOCK = threading.Lock()  # LLVM's global context and symbol table are not thread-safe
_OBJECT_CACHE_SIZE = 64


def compile_module(text: str, constants: Mapping[str, Array], optimizes: bool) -> llvm.ExecutionEngine:
    """Return an engine that owns the code for `text`. The arrays of its external `constants` must outlive it."""
    # Waiting for another thread is interruptible. It can't be a daemon, as LLVM crashes if exit overtakes it.
    return get_thread_pool(os.getpid()).submit(_link_module, text, constants, optimizes).result()


@functools.cache
def get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """A forked child has another `process_id`, and so does not wait for its parent's threads."""
    return ThreadPoolExecutor(thread_name_prefix="cogspec")


def _link_module(text: str, constants: Mapping[str, Array], optimizes: bool) -> llvm.ExecutionEngine:
    with _COMPILER_LOCK:
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _create_target_machine(optimizes))
        for name, array in constants.items():
            llvm.add_symbol(name, array.ctypes.data)
        engine.add_object_file(llvm.ObjectFileRef.from_data(_emit_object(text, optimizes)))
        engine.finalize_object()
        return engine


@functools.lru_cache(_OBJECT_CACHE_SIZE)
def _emit_object(text: str, optimizes: bool) -> bytes:
    """Return relocatable code, which serves the same model on any data of the same shape."""
    machine, module = _create_target_machine(optimizes), llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return bytes(machine.emit_object(module))


def _create_target_machine(optimizes: bool) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target, features = llvm.Target.from_triple(llvm.get_process_triple()), llvm.get_host_cpu_features().flatten()
    return target.create_target_machine(llvm.get_host_cpu_name(), features, opt=int(optimizes), jit=True)
