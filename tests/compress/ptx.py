"""Runs the PTX of a kernel in NumPy, so that what the real compiler made of it can be checked.

It follows NVIDIA's "Parallel Thread Execution ISA", for the instructions that our kernels use. The
128 threads of a block go in step. That would hide a missing barrier, so any word of shared memory
that one thread writes and another touches, with no barrier between, is an error.
"""

import operator
import re

import numpy as np

THREADS = 128
_THREAD = np.arange(THREADS)
_LANE = _THREAD % 32
_TYPES = {"f32": np.float32, "pred": np.uint8} | {
    f"{kind}{size}": np.dtype(f"{'i' if kind == 's' else 'u'}{size // 8}").type
    for kind in "bus"
    for size in (16, 32, 64)
}
_PLAIN = {
    "mov": lambda a: a,
    "cvta": lambda a: a,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mad": lambda a, b, c: a * b + c,
    "neg": operator.neg,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "popc": lambda a: np.bitwise_count(a).astype(np.uint32),
    "fma": lambda a, b, c: (a.astype(np.float64) * b + c).astype(np.float32),
}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")} | {
    "ne": lambda a, b: (a < b) | (a > b),
    "neu": operator.ne,
}
_NOBODY, _SEVERAL = -1, -2


class _Block:
    def __init__(self, buffers, number):
        self.buffers = buffers
        self.registers = {"%tid.x": _THREAD.astype(np.uint64)}
        self.registers["%ctaid.x"] = np.full(THREADS, number, np.uint64)
        self.shared = np.random.default_rng(number).integers(0, 2**32, 12288, np.uint32)
        self.barrier()

    def barrier(self):
        self.reader, self.writer = np.full((2, len(self.shared)), _NOBODY)

    def get(self, text, type):
        dtype = _TYPES[type]
        if text[0] in "%!":
            bits = self.registers[text.lstrip("!")] ^ np.uint64(text[0] == "!")
        elif text[0] == "{":
            low, high = (self.get(half, "u16").astype(np.uint64) for half in text[1:-1].split(", "))
            bits = low | high << np.uint64(16)
        else:
            number = 0 if "shmem" in text else int(text.replace("0f", "0x", text[:2] == "0f"), 0)
            bits = np.full(THREADS, number % (2 if type == "pred" else 2**64), np.uint64)
        return bits.astype(f"u{dtype().itemsize}").view(dtype)

    def set(self, name, values):
        self.registers[name] = values.view(f"u{values.itemsize}").astype(np.uint64)

    def address(self, text):
        base, _, offset = text[1:-1].partition("+")
        return self.get(base, "s64") + int(offset or 0)

    def touch(self, words, own, other):
        """Notes who touched these words, and checks against those who did so the `other` way."""
        assert ((other[words] == _NOBODY) | (other[words] == _THREAD)).all(), "a barrier is missing"
        before = own[words]
        own[words] = _THREAD
        own[words[(own[words] != _THREAD) | ((before != _NOBODY) & (before != _THREAD))]] = _SEVERAL

    def memory(self, parts, address, write):
        """An array, and each thread's place in it."""
        dtype = np.dtype(f"u{_TYPES[parts[-1]]().itemsize}")
        places, misaligned = np.divmod(address & (2**40 - 1), dtype.itemsize)
        assert not misaligned.any()
        if "shared" in parts:
            order = (self.writer, self.reader) if write else (self.reader, self.writer)
            self.touch(places, *order)
            return self.shared, places
        (number,) = set(address >> 40)
        return self.buffers[number - 1].reshape(-1).view(dtype), places

    def access(self, parts, operands):
        if parts[1].startswith("param"):
            number = int(operands[1][1:-1].rpartition("_")[2])
            return self.set(operands[0], np.full(THREADS, (number + 1) << 40))
        if parts[0] == "atom":
            assert "add" in parts
            memory, places = self.memory(parts, self.address(operands[1]), write=True)
            return np.add.at(memory, places, self.get(operands[2], "u32"))
        names, where = operands if parts[0] == "ld" else operands[::-1]
        for n, name in enumerate(names.strip("{}").split(", ")):
            memory, places = self.memory(parts, self.address(where) + 4 * n, parts[0] == "st")
            if parts[0] == "ld":
                self.set(name, memory[places])
            else:
                memory[places] = self.get(name, parts[-1]).view(memory.dtype)
        return None

    def across_warp(self, parts, operands):
        if parts[0] == "vote":
            return self.each_warp(self.get(operands[0], "pred").astype(np.uint32) << _LANE)
        x = self.get(operands[0], "u32")
        if parts[0] == "redux":
            assert "add" in parts
            return self.each_warp(x)
        by = self.get(operands[1], "s32")
        lane = {"up": np.where(by > _LANE, _LANE, _LANE - by), "bfly": _LANE ^ by, "idx": by}
        return x[_THREAD - _LANE + lane[parts[2]]]

    def each_warp(self, x):
        return np.repeat(x.reshape(-1, 32).sum(1), 32).astype(np.uint32)

    def compute(self, parts, operands):
        name, type = parts[0], parts[-1]
        if name in ("vote", "redux", "shfl"):
            return self.across_warp(parts, operands)
        if name == "cvt" and type == "bf16":
            return self.get(operands[0], "u16").astype(np.uint32) << 16
        a = self.get(operands[0], type)
        if name == "cvt":
            return a.astype(_TYPES[parts[-2]])
        if name == "not":
            return a ^ 1 if type == "pred" else ~a
        if name in ("shl", "shr"):  # NumPy too gives 0 or -1 for a shift past the end.
            by = np.minimum(self.get(operands[1], "u32"), 64).astype(a.dtype)
            return a << by if name == "shl" else a >> by
        if name == "selp":
            return np.where(self.get(operands[2], "pred"), a, self.get(operands[1], type))
        if name == "setp":
            truth = _COMPARISONS[parts[1]](a, self.get(operands[1], type)).astype(np.uint8)
            if len(parts) == 4:
                return _PLAIN[parts[2]](truth, self.get(operands[2], "pred"))
            return truth
        if "wide" in parts:
            wide = f"{type[0]}64"
            product = a.astype(_TYPES[wide]) * self.get(operands[1], type)
            return product + self.get(operands[2], wide) if name == "mad" else product
        xs = [self.get(x, type) for x in operands]
        if name == "div":
            return a / xs[1] if type == "f32" else np.trunc(a / xs[1]).astype(a.dtype)
        if name == "bfe":
            assert type == "u32"
            return (a >> xs[1]) & ((np.uint32(1) << xs[2]) - 1)
        if name == "shf":
            assert parts[1:3] == ["l", "wrap"]
            return (xs[1] << (xs[2] & 31)) | (a >> (32 - (xs[2] & 31)))
        if "hi" in parts:
            wide = a.astype(_TYPES[f"{type[0]}64"]) * xs[1]
            return (wide >> 8 * a.itemsize).astype(a.dtype)
        return _PLAIN[name](*xs)


def _parse(ptx):
    program, labels = [], {}
    body = re.sub(r"//.*", "", ptx[ptx.index("\n{") :])
    for line in body.splitlines():
        if label := re.fullmatch(r"(\$\w+):\s*", line):
            labels[label[1]] = len(program)
        elif match := re.fullmatch(r"\s+(?:@(\S+) )?([a-z][\w.:]*)\s*(.*);\s*", line):
            operands = re.findall(r"\{.*?\}|[^,\s]+", match[3])
            program.append((match[1], match[2].split("."), operands))
    return program, labels


def run(ptx, blocks, *buffers):
    """Runs blocks 0, 1, ... of the kernel on NumPy arrays, which are its parameters in order."""
    program, labels = _parse(ptx)
    for number in range(blocks):
        block, at = _Block(buffers, number), 0
        while True:
            guard, parts, operands = program[at]
            at += 1
            if guard:
                (taken,) = set(block.get(guard, "pred"))  # Our threads never part ways.
                if not taken:
                    continue
            if parts[0] == "ret":
                break
            if parts[0] == "bra":
                at = labels[operands[0]]
            elif parts[0] == "bar":
                block.barrier()
            elif parts[0] in ("ld", "st", "atom"):
                block.access(parts, operands)
            elif parts[0] not in ("fence", "elect"):  # Mosaic's preamble; nothing uses the elected.
                with np.errstate(all="ignore"):
                    block.set(operands[0], block.compute(parts, operands[1:]))
