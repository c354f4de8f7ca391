"""Warpgroups, the programs that they make up, and a grid of those. Each yields whenever it may have to wait."""

import random
import struct
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import torch

from ptx import matrix
from ptx.arithmetic import U64, bits_of, compute, decode, encode
from ptx.matrix import THREAD

SHARED_BASE = 1024  # the driver's own
_MAX_IDLE_TURNS = 20_000
_NO_EFFECT = ("fence", "membar", "setmaxnreg", "prefetch")


class GlobalMemory:
    def __init__(self, tensors):
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        self.regions = {base: torch.empty(0, dtype=torch.uint8).set_(each).numpy() for base, each in storages.items()}

    def locate(self, addresses, size):
        """An array of bytes, and the (threads, size) indices in it."""
        assert not (addresses % size).any(), "a misaligned access"
        for base, region in self.regions.items():
            if base <= addresses.min() and addresses.max() + size <= base + len(region):
                return region, (addresses - base)[:, None] + np.arange(size)
        raise AssertionError(f"an access out of bounds, at {addresses.min():#x} to {addresses.max():#x}")


@dataclass
class MBarrier:
    expected: int
    arrived: int = 0
    phase: int = 0
    copies: list = field(default_factory=list)  # they land only when the phase completes, which is the latest they may

    def arrive(self, count, shared):
        self.arrived += count
        assert self.arrived <= self.expected
        if self.arrived == self.expected:
            for indices, data in self.copies:
                shared[indices] = data
            self.arrived, self.phase, self.copies = 0, self.phase ^ 1, []


class Block:
    """One program's shared state."""

    def __init__(self, program, constants, memory, shared_bytes):
        self.program, self.constants, self.memory = program, constants, memory
        self.shared = np.full(SHARED_BASE + shared_bytes, 0xFF, np.uint8)
        self.arrivals, self.mbarriers = defaultdict(int), {}


class Warpgroup:
    def __init__(self, block, number):
        self.block, self.active, self.progress = block, np.ones(128, bool), 0
        self.registers = defaultdict(lambda: np.full(128, 0x7FDE7FAD, U64))
        self.registers.update({name: np.full(128, value, U64) for name, value in block.constants.items()})
        self.registers["%tid.x"], self.registers["%laneid"] = (
            (THREAD + 128 * number).astype(U64),
            (THREAD % 32).astype(U64),
        )
        self.copies, self.copy_groups, self.operands, self.committed = [], [], [], []

    def read(self, operand):
        return np.full(128, operand, U64) if isinstance(operand, int) else self.registers[operand]

    def write(self, name, values):
        self.registers[name] = values if self.is_whole else np.where(self.active, values, self.registers[name])

    def address(self, operand, bits=64):
        return ((self.read(operand[0]) + U64(operand[1] % 2**64)) & U64(2**bits - 1)).astype(np.int64)

    def run(self):
        """Threads that part at a branch run lowest address first, which brings them together again."""
        program, paths = self.block.program, {0: self.active}
        while paths:
            at = min(paths)
            threads = paths.pop(at)
            guard, is_negated, name, modifiers, operands = instruction = program.instructions[at]
            self.active = threads & (decode(self.read(guard), "pred") ^ is_negated) if guard else threads
            self.is_whole, targets = self.active.all(), [(at + 1, threads)]
            if name in ("bra", "brx", "ret", "exit"):
                targets = [(at + 1, threads & ~self.active), *self.branch(name, operands)]
            elif self.active.any() and name not in _NO_EFFECT:
                try:
                    if method := getattr(self, f"run_{name}", None):
                        yield from method(modifiers, operands) or ()
                    else:
                        self.write(operands[0], compute(name, modifiers, [self.read(x) for x in operands[1:]]))
                except Exception as error:
                    error.add_note(f"in {instruction}")
                    raise
            for target, some in targets:
                if some is threads or some.any():
                    paths[target] = paths[target] | some if target in paths else some

    def branch(self, name, operands):
        labels, instructions = self.block.program.labels, self.block.program.instructions
        if name in ("ret", "exit"):
            return []
        if name == "bra":
            return [(labels[operands[0]], self.active.copy())]
        table = instructions[labels[operands[1]]].operands
        return [(labels[label], self.active & (self.read(operands[0]) == i)) for i, label in enumerate(table)]

    def run_(self, modifiers, operands):
        assert modifiers == ["branchtargets"]

    def run_mov(self, modifiers, operands):
        target, source = operands
        pieces = target if isinstance(target, list) else source if isinstance(source, list) else [source]
        bits = bits_of(modifiers[-1]) // len(pieces)
        mask = U64(2**bits - 1)
        if isinstance(target, list):
            whole = self.read(source)
            for i, piece in enumerate(target):
                self.write(piece, whole >> U64(i * bits) & mask)
        else:
            self.write(target, sum((self.read(piece) & mask) << U64(i * bits) for i, piece in enumerate(pieces)))

    def run_createpolicy(self, modifiers, operands):
        self.write(operands[0], self.read(0))

    def run_elect(self, modifiers, operands):
        self.write(operands[0].split("|")[1], (THREAD % 32 == 0).astype(U64))

    def run_shfl(self, modifiers, operands):
        lane, amount = THREAD % 32, self.read(operands[2]).astype(np.int64) % 32
        source = {"bfly": lane ^ amount, "idx": amount, "up": np.where(lane >= amount, lane - amount, lane)}[
            modifiers[1]
        ]
        self.write(operands[0], self.read(operands[1])[THREAD - lane + source])

    def run_redux(self, modifiers, operands):
        reduce = {"add": np.add, "max": np.maximum, "min": np.minimum, "or": np.bitwise_or}[modifiers[1]].reduce
        values = decode(self.read(operands[1]), modifiers[-1]).reshape(4, 32)
        self.write(operands[0], encode(reduce(values, 1).repeat(32), modifiers[-1]))

    def locate(self, modifiers, operand, size):
        if modifiers[0].startswith("global") or "global" in modifiers:
            return self.block.memory.locate(self.address(operand)[self.active], size)
        addresses = self.address(operand, 32)[self.active]
        assert not (addresses % size).any() and addresses.min() >= SHARED_BASE
        return self.block.shared, addresses[:, None] + np.arange(size)

    def run_ld(self, modifiers, operands):
        if modifiers[0].startswith("param"):
            return self.write(operands[0], self.read(operands[1][0]))
        targets, kind = operands[0] if isinstance(operands[0], list) else operands[:1], modifiers[-1]
        region, indices = self.locate(modifiers, operands[1], len(targets) * bits_of(kind) // 8)
        values = np.zeros((128, len(targets)), U64)
        values[self.active] = region[indices].view(f"{'i' if kind[0] == 's' else 'u'}{bits_of(kind) // 8}")
        for target, column in zip(targets, values.T, strict=True):
            self.write(target, column)
        return [None] if "gpu" in modifiers else ()  # it may be polling

    def run_st(self, modifiers, operands):
        sources, size = operands[1] if isinstance(operands[1], list) else operands[1:2], bits_of(modifiers[-1]) // 8
        region, indices = self.locate(modifiers, operands[0], len(sources) * size)
        region[indices] = np.stack([self.read(x)[self.active] for x in sources], 1).astype(f"u{size}").view(np.uint8)

    def run_atom(self, modifiers, operands):
        yield
        assert self.active.sum() == 1
        size = bits_of(modifiers[-1]) // 8
        region, indices = self.locate(modifiers, operands[1], size)
        old, value = region[indices].view(f"u{size}")[0].astype(U64), self.read(operands[2])[self.active]
        new = value if modifiers[-2] == "exch" else compute(modifiers[-2], modifiers[-1:], [old, value])
        region[indices] = new.astype(f"u{size}").view(np.uint8)
        self.write(operands[0], old.repeat(128))

    def run_red(self, modifiers, operands):
        return self.run_atom(modifiers, ["_", *operands])

    def fragments(self, modifiers, address, registers):
        rows, registers = self.address(address, 32), registers if isinstance(registers, list) else [registers]
        return [(name, matrix.fragment_addresses(rows, i, "trans" in modifiers)) for i, name in enumerate(registers)]

    def run_ldmatrix(self, modifiers, operands):
        for name, indices in self.fragments(modifiers, operands[1], operands[0]):
            self.write(name, self.block.shared[indices].view(np.uint32)[:, 0].astype(U64))

    def run_stmatrix(self, modifiers, operands):
        for name, indices in self.fragments(modifiers, *operands):
            self.block.shared[indices] = self.read(name).astype(np.uint32)[:, None].view(np.uint8)

    def run_bar(self, modifiers, operands):
        if "warp" in modifiers:
            return None
        assert self.is_whole
        if "red" in modifiers:  # one warpgroup's vote
            return self.write(operands[0], self.read(operands[3]).max().repeat(128))
        block, name = self.block, int(self.read(operands[0])[0])
        count = operands[1] if len(operands) > 1 else block.program.threads
        goal = (block.arrivals[name] // count + 1) * count
        block.arrivals[name] += 128
        self.progress += 1
        yield
        while block.arrivals[name] < goal:
            yield

    run_barrier = run_bar

    def run_mbarrier(self, modifiers, operands):
        address = next(x for x in operands if isinstance(x, tuple))
        barriers, address = self.block.mbarriers, int(self.address(address, 32)[self.active][0])
        if modifiers[0] == "init":
            barriers[address] = MBarrier(operands[1])
        elif modifiers[0] == "arrive":
            barriers[address].arrive(self.active.sum() * (operands[2:] or [1])[0], self.block.shared)
        else:
            yield
            while barriers[address].phase == self.read(operands[2])[0] & U64(1):
                yield
            self.write(operands[0], self.read(1))

    def run_cp(self, modifiers, operands):
        shared = self.block.shared
        if modifiers[1] == "cg":
            _, indices = self.locate(["shared"], operands[0], 16)
            data, is_read = np.zeros(indices.shape, np.uint8), self.read(operands[3])[self.active] != 0
            if is_read.any():
                region, sources = self.block.memory.locate(self.address(operands[1])[self.active][is_read], 16)
                data[is_read] = region[sources]
            shared[indices] = 0xFF
            self.copies.append((indices, data))
        elif modifiers[1] == "mbarrier":
            barrier = self.block.mbarriers[int(self.address(operands[0], 32)[0])]
            barrier.copies, self.copies = barrier.copies + self.copies, []
            barrier.arrive(self.active.sum(), shared)
        elif modifiers[1] == "commit_group":
            self.copy_groups, self.copies = [*self.copy_groups, self.copies], []
        elif modifiers[1] == "wait_group":
            while len(self.copy_groups) > operands[0]:
                for indices, data in self.copy_groups.pop(0):
                    shared[indices] = data
        elif modifiers[1] == "bulk":  # a prefetch must stay in bounds too
            start = self.address(operands[0])[self.active]
            for offset in (0, self.read(operands[1])[self.active].astype(np.int64) - 16):
                self.block.memory.locate(start + offset, 16)

    def shared_operand(self, descriptor, size, kind, is_transposed):
        indices = matrix.operand_addresses(int(self.read(descriptor)[0]), size, kind, is_transposed)
        self.operands.append((indices, self.block.shared[indices]))
        return matrix.operand_from_bytes(self.operands[-1][1], kind)

    def run_wgmma(self, modifiers, operands):
        assert self.is_whole
        if modifiers[0] == "commit_group":
            self.committed, self.operands = [*self.committed, self.operands], []
        elif modifiers[0] == "wait_group":
            yield
            while len(self.committed) > operands[0]:
                for indices, data in self.committed.pop(0):
                    assert (self.block.shared[indices] == data).all(), "an operand changed under a product"
        elif modifiers[0] == "mma_async":
            targets, a, b, adds, _, _, *transposed = operands
            kind, transposed = modifiers[-1], [0, 0, *transposed][-2:]
            if isinstance(a, list):
                a = matrix.operand_from_registers([self.read(x) for x in a], kind)
            else:
                a = self.shared_operand(a, 64, kind, transposed[0])
            b = self.shared_operand(b, 2 * len(targets), kind, transposed[1])
            places, sums = matrix.accumulator_places(len(targets)), np.zeros((64, len(b)), np.float32)
            if self.read(adds)[0] & U64(1):
                sums[places] = decode(np.stack([self.read(x) for x in targets]), "f32")
            sums = matrix.fp8_product(a, b, sums) if bits_of(kind) == 8 else sums + a @ b.T
            self.registers.update(zip(targets, encode(sums[places], "f32"), strict=True))


def _raw_argument(value, kind):
    if hasattr(value, "data_ptr"):
        return value.data_ptr()
    return struct.unpack("I", struct.pack("f", value))[0] if isinstance(value, float) else value % 2 ** bits_of(kind)


def launch(program, grid, shared_bytes, arguments, resident=None, seed=0):
    """Starts the programs in order, `resident` at a time. Warpgroups take turns at random, some far more often."""
    memory = GlobalMemory([x for x in arguments if hasattr(x, "data_ptr")])
    constants = {name: _raw_argument(x, kind) for (name, kind), x in zip(program.parameters, arguments, strict=False)}
    constants |= {"global_smem": SHARED_BASE, "%dynamic_smem_size": shared_bytes}
    constants |= {"%nctaid.x": grid[0], "%nctaid.y": grid[1], "%ctaid.z": 0}
    waiting = [{"%ctaid.x": x, "%ctaid.y": y} for y in range(grid[1]) for x in range(grid[0])]
    draws, running, idle_turns = random.Random(seed), [], 0
    with np.errstate(all="ignore"):
        while waiting or running:
            while waiting and len({group.block for group, *_ in running}) < (resident or len(waiting) + len(running)):
                block = Block(program, constants | waiting.pop(0), memory, shared_bytes)
                groups = [Warpgroup(block, number) for number in range(program.threads // 128)]
                running += [(group, group.run(), draws.choice((1, 8))) for group in groups]
            group, steps, _ = entry = draws.choices(running, [pace for *_, pace in running])[0]
            before = group.progress
            if next(steps, "done"):
                running.remove(entry)
            idle_turns = 0 if group.progress > before else idle_turns + 1
            assert idle_turns < _MAX_IDLE_TURNS, "a deadlock"
