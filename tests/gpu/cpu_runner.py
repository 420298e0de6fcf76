"""Runs a compiled GPU kernel on the CPU, and checks every memory access and every barrier.

The code is the LLVM IR that numba-cuda gives to NVIDIA's compiler, with multiplications and
additions fused as there. Each GPU thread is a coroutine that yields at barriers. A launch fails on
a race, on an access outside the kernel's arrays or a misaligned one, and on a barrier that only
some threads reach. Shared memory holds rubbish when a block starts, and after a grid-wide barrier.
"""

import ctypes
import itertools
import re

import llvmlite.binding as llvm
import numba
import numpy as np
from numba import types

RUBBISH = 0xA5
N_RESIDENT_BLOCKS = 3
MAX_THREADS = 256
STACK_BYTES = 2**17 + 320  # not a power of two, so that the stacks use different cache lines

READ, WRITE, ATOMIC = range(3)
GLOBAL, SHARED, PRIVATE = range(3)
# Why a thread stopped. A barrier has a number of its own above these: odd if it is grid-wide.
RACE, OUT_OF_BOUNDS, MISALIGNED, DIVERGED, RETURNED = range(-4, 1)
FAULTS = {
    RACE: "a race",
    OUT_OF_BOUNDS: "an access out of bounds",
    MISALIGNED: "a misaligned access",
    DIVERGED: "a barrier that only some threads reach",
}

# Time advances at every barrier. Accesses before GRID_TIME are ordered with all threads. Those from
# then until BLOCK_TIME were made by other blocks, and those at TIME by the block's other threads.
THREAD, BLOCK, N_THREADS, N_BLOCKS, TIME, BLOCK_TIME, GRID_TIME, N_REGIONS, ENTRY, ARGS = range(10)
N_GLOBAL_ATOMICS = 10
STATE = np.zeros(11, np.int64)
REGIONS = np.zeros((256, 3), np.int64)  # start, stop and kind of memory, sorted by start
# A hash table of addresses. Each has `time * 1024 + thread` for a read, a write and an atomic.
HISTORY_SIZE, SEVERAL_THREADS = 2**19, 1023
HISTORY = np.zeros((HISTORY_SIZE, 4), np.int64)
STACKS = np.empty(N_RESIDENT_BLOCKS * MAX_THREADS * STACK_BYTES, np.uint8)
INTEGERS = types.CPointer(types.int64)


@numba.cfunc(types.int64(INTEGERS, INTEGERS, INTEGERS, types.int64, types.int64, types.int64))
def check_access(state, regions, history, address, kind, alignment):
    """Record an access, and return a fault or 0."""
    low, high = 0, state[N_REGIONS] - 1
    while low < high:
        middle = (low + high + 1) >> 1
        low, high = (middle, high) if regions[3 * middle] <= address else (low, middle - 1)
    if not regions[3 * low] <= address < regions[3 * low + 1]:
        return OUT_OF_BOUNDS
    if regions[3 * low + 2] == PRIVATE:
        return 0
    if address & (alignment - 1):
        return MISALIGNED
    state[N_GLOBAL_ATOMICS] += kind == ATOMIC and regions[3 * low + 2] == GLOBAL
    hashed = (address >> 2) + (address & 3) * 131_071 + (address >> 21) * 40_503
    at = 4 * (hashed & HISTORY_SIZE - 1)
    if history[at] != address:
        history[at], history[at + 1], history[at + 2], history[at + 3] = address, 0, 0, 0
    for earlier_kind in range(3):
        time, thread = divmod(history[at + 1 + earlier_kind], 1024)
        is_other_thread = time == state[TIME] and thread != state[THREAD]
        is_other_block = state[GRID_TIME] <= time < state[BLOCK_TIME]
        if is_other_thread or (is_other_block and regions[3 * low + 2] == GLOBAL):
            if kind == WRITE or kind != earlier_kind:
                return RACE
            if is_other_thread:
                history[at + 1 + kind] = time * 1024 + SEVERAL_THREADS
        elif kind == earlier_kind:
            history[at + 1 + kind] = state[TIME] * 1024 + state[THREAD]
    return 0


def pointer(array, index=0):
    return f"ptr inttoptr (i64 {array.ctypes.data + 8 * index} to ptr)"


# A coroutine's saved registers lie just above its stack.
COROUTINES = f"""
declare i32 @_setjmp(ptr) returns_twice
declare void @_longjmp(ptr, i32) noreturn
declare void @llvm.stackrestore.p0(ptr)
@scheduler = internal global [64 x i64] zeroinitializer, align 16
@running = internal global ptr null
@reason = internal global i64 0

define void @gpu_stop(i64 %reason) noinline {{
  store i64 %reason, ptr @reason
  %registers = load ptr, ptr @running
  %jumped = call i32 @_setjmp(ptr %registers)
  switch i32 %jumped, label %resumed [i32 0, label %leave]
leave:
  call void @_longjmp(ptr @scheduler, i32 1)
  unreachable
resumed:
  ret void
}}

define internal void @run_thread() noinline {{
  %entry = load ptr, {pointer(STATE, ENTRY)}
  %args = load ptr, {pointer(STATE, ARGS)}
  call void %entry(ptr %args)
  call void @gpu_stop(i64 {RETURNED})
  unreachable
}}

define i64 @gpu_resume(ptr %registers, i64 %is_new) noinline {{
  store ptr %registers, ptr @running
  %jumped = call i32 @_setjmp(ptr @scheduler)
  switch i32 %jumped, label %stopped [i32 0, label %enter]
enter:
  switch i64 %is_new, label %start [i64 0, label %resume]
start:
  call void @llvm.stackrestore.p0(ptr %registers)
  call void @run_thread()
  unreachable
resume:
  call void @_longjmp(ptr %registers, i32 1)
  unreachable
stopped:
  %reason = load i64, ptr @reason
  ret i64 %reason
}}

define void @gpu_access(i64 %address, i64 %kind, i64 %alignment) {{
  %fault = call i64 inttoptr (i64 {check_access.address} to ptr)(
    {pointer(STATE)}, {pointer(REGIONS)}, {pointer(HISTORY)},
    i64 %address, i64 %kind, i64 %alignment
  )
  switch i64 %fault, label %stop [i64 0, label %proceed]
stop:
  call void @gpu_stop(i64 %fault)
  unreachable
proceed:
  ret void
}}
"""


def target_machine():
    features = llvm.get_host_cpu_features().flatten()
    target = llvm.Target.from_default_triple()
    return target.create_target_machine(llvm.get_host_cpu_name(), features, opt=1, jit=True)


def load(text):
    """Compile IR to machine code."""
    module = llvm.parse_assembly(text)
    module.verify()
    engine = llvm.create_mcjit_compiler(module, target_machine())
    engine.finalize_object()
    return engine, module


SUPPORT = load(COROUTINES)[0]
for symbol in "gpu_stop", "gpu_resume", "gpu_access":
    llvm.add_symbol(symbol, SUPPORT.get_function_address(symbol))
resume = types.ExternalFunction("gpu_resume", types.int64(types.int64, types.int64))


@numba.njit
def run_block(state, first_stack, is_new):
    """Run a block's threads until they return, reach a grid-wide barrier or cause a fault."""
    state[BLOCK_TIME] = state[TIME] + 1
    while True:
        state[TIME] += 1
        reason = RETURNED
        for turn in range(state[N_THREADS]):
            thread = state[THREAD] = (turn * 97 + state[TIME]) % state[N_THREADS]
            stopped = resume(first_stack + (thread + 1) * STACK_BYTES - 512, is_new)
            if stopped < RETURNED or (turn and stopped != reason):
                return stopped if stopped < RETURNED else DIVERGED
            reason = stopped
        if reason == RETURNED or reason % 2:
            return reason
        is_new = 0


def inlined(sources, name):
    """Link a kernel's modules into one function, whose local variables are not in memory."""
    module, machine = llvm.parse_assembly(""), target_machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for text in dict.fromkeys(sources):
        part = llvm.parse_assembly(re.sub(r'(?m)^(target |!nvvm|@"?llvm\.used).*', "", text))
        part.triple, part.data_layout = module.triple, module.data_layout
        module.link_in(part)
    for function in module.functions:
        if not function.is_declaration and function.name != name:
            function.add_function_attribute("alwaysinline")
            function.linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_always_inliner_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


# A pointer is a name, or a constant expression in parentheses.
POINTER = r"ptr(?: addrspace\(\d\))? (?:[%@][^ ,]+|[a-z ]+\(.*\))"
ACCESSES = {
    READ: re.compile(rf"= load .*?, ({POINTER}), align (\d+)"),
    WRITE: re.compile(rf"^  store .*?, ({POINTER}), align (\d+)"),
    ATOMIC: re.compile(rf"= (?:atomicrmw \w+|cmpxchg) ({POINTER}), i\d+ .*align (\d+)"),
}
REGISTERS = {"tid": THREAD, "ctaid": BLOCK, "ntid": N_THREADS, "nctaid": N_BLOCKS}


def instrumented(text):
    """Check before each access, yield at each barrier, and replace what only a GPU has."""
    lines, numbers = [], itertools.count(1)
    for line in text.splitlines():
        if line.startswith("  ") and re.search(r"\b(load|store|atomicrmw|cmpxchg|memcpy) ", line):
            ((kind, found),) = ((k, m) for k, p in ACCESSES.items() if (m := p.search(line)))
            address = f"%address{next(numbers)}"
            lines.append(f"{address} = ptrtoint {found[1]} to i64")
            lines.append(f"call void @gpu_access(i64 {address}, i64 {kind}, i64 {found[2]})")
        elif re.search(r"call .*@llvm\.nvvm\.barrier", line):
            line = f"call void @gpu_stop(i64 {2 * next(numbers)})"
        elif found := re.search(r"(.*= ).*call .*@cudaCGSynchronize", line):
            line = f"call void @gpu_stop(i64 {2 * next(numbers) + 1})\n{found[1]}add i32 0, 0"
        elif found := re.search(r"(.*= ).*call .*@cudaCGGetIntrinsicHandle", line):
            line = f"{found[1]}add i64 0, 0"
        elif found := re.search(r"(.*= ).*call .*@llvm\.nvvm\.read\.ptx\.sreg\.(\w+)\.x", line):
            line = f"{found[1]}load i32, {pointer(STATE, REGISTERS[found[2]])}"
        lines.append(line)
    text = re.sub(r"= (fmul|fadd|fsub) ", r"= \1 contract ", "\n".join(lines))
    text = text.replace("@__nv_isnand", "@isnan").replace("@__nv_", "@")  # the C library's instead
    text = re.sub(r"= \w* ?(?:\w+_addr )?addrspace\(3\) global", "= addrspace(3) global", text)
    return text + "\ndeclare void @gpu_stop(i64)\ndeclare void @gpu_access(i64, i64, i64)\n"


def entry_point(name, parameters):
    """A function that calls a kernel with arguments from an array of 64-bit words."""
    lines = ["define void @gpu_entry(ptr %words) {"]
    for index, kind in enumerate(parameters):
        lines.append(f"%word{index} = getelementptr i64, ptr %words, i64 {index}")
        lines.append(f"%argument{index} = load {kind}, ptr %word{index}")
    listed = ", ".join(f"{kind} %argument{index}" for index, kind in enumerate(parameters))
    return "\n".join([*lines, f'call void @"{name}"({listed})', "ret void", "}"])


class CpuKernel:
    """A kernel's LLVM modules, compiled for this CPU."""

    def __init__(self, sources, name):
        module = inlined(sources, name)
        self.parameters = [str(each.type) for each in module.get_function(name).arguments]
        text = instrumented(str(module)) + entry_point(name, self.parameters)
        self.engine, module = load(text)
        size_of = self.engine.target_data.get_abi_size
        self.shared = [
            (self.engine.get_global_value_address(each.name), size_of(each.global_value_type))
            for each in module.global_variables
            if "addrspace(3)" in str(each.type)
        ]

    def run(self, n_blocks, n_threads, is_cooperative, words, arrays):
        """Launch with packed arguments. `arrays` gives the start and size of what may be used.

        Returns the number of atomic operations on global memory.
        """
        regions = {(STACKS.ctypes.data, STACKS.ctypes.data + STACKS.size, PRIVATE)}
        for kind, listed in (GLOBAL, arrays), (SHARED, self.shared):
            regions |= {(start, start + size, kind) for start, size in listed}
        REGIONS[: len(regions)], STATE[N_REGIONS] = sorted(regions), len(regions)
        STATE[N_THREADS], STATE[N_BLOCKS], STATE[ARGS] = n_threads, n_blocks, words.ctypes.data
        STATE[N_GLOBAL_ATOMICS] = 0
        STATE[ENTRY] = self.engine.get_function_address("gpu_entry")
        assert n_threads <= MAX_THREADS
        assert n_blocks <= (N_RESIDENT_BLOCKS if is_cooperative else 2**31 - 1)
        for phase in itertools.count():
            STATE[GRID_TIME] = STATE[TIME] + 1
            blocks = np.random.default_rng(phase).permutation(n_blocks)
            reasons = {self._run_block(block, is_cooperative, phase == 0) for block in blocks}
            assert len(reasons) == 1, FAULTS[DIVERGED]
            if reasons == {RETURNED}:
                return int(STATE[N_GLOBAL_ATOMICS])
            assert is_cooperative, "a grid-wide barrier in an ordinary launch"

    def _run_block(self, block, is_cooperative, is_new):
        for start, size in self.shared:
            ctypes.memset(start, RUBBISH, size)
        STATE[BLOCK] = block
        first_stack = STACKS.ctypes.data + is_cooperative * block * MAX_THREADS * STACK_BYTES
        reason = run_block(STATE, first_stack, int(is_new))
        assert reason >= RETURNED, f"{FAULTS[reason]}, in block {block}, thread {STATE[THREAD]}"
        return reason
