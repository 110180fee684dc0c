"""What a compiled GPU program launches, read from the text of its HLO."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

CONTROL = ("while", "conditional")
# These only name memory, and launch nothing.
_FREE = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier")
_READS_PART = ("slice", "dynamic-slice", "gather")
_WRITES_PART = {"dynamic-update-slice": 1, "scatter": 2}  # the operand that is written in place
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.DOTALL | re.MULTILINE)
_INSTRUCTION = re.compile(r"%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b([a-z]+)(\d*)\w*\[([\d,]*)\]")


class Launch(NamedTuple):
    """A kernel, a call of a library such as cuBLAS, a copy, a loop or a branch."""

    name: str
    kind: str  # its opcode, or the library's function
    times: int  # in one call of the program
    traffic: int  # bytes read and written each time
    shapes: str  # of its results
    sources: list[str]  # the JAX operations in it


class _Instruction(NamedTuple):
    name: str
    shapes: list[str]
    opcode: str
    operands: list[str]
    attributes: str

    def named(self, attribute: str) -> list[str]:
        found = re.search(rf"\b{attribute}=(\{{.*?\}}|\S+)", self.attributes)
        return _names(found[1]) if found else []


_Computation = dict[str, _Instruction]  # in order, so that its result is last


def launches(text: str) -> list[Launch]:
    """A loop of unknown length counts as one turn, and a branch as its longest arm."""
    module, entry = {}, ""
    for is_entry, name, body in _COMPUTATION.findall(text):
        module[name] = {
            label: _Instruction(label, [x[0] for x in _ARRAY.finditer(shape)], op, _names(of), rest)
            for label, shape, op, of, rest in _INSTRUCTION.findall(body)
        }
        entry = name if is_entry else entry
    return list(_walk(module, entry, 1))


def _names(text: str) -> list[str]:
    return re.findall(r"%([\w.\-]+)", text)


def _walk(module: dict[str, _Computation], name: str, times: int) -> Iterator[Launch]:
    for step in module[name].values():
        if step.opcode in CONTROL:
            yield Launch(step.name, step.opcode, times, 0, "", _sources([step]))
        if step.opcode == "while":
            known = re.search(r'"known_trip_count":\{"n":"(\d+)', step.attributes)
            for part in step.named("condition") + step.named("body"):
                # With a known count the host runs the loop, and never computes its condition.
                if not known or part in step.named("body"):
                    yield from _walk(module, part, times * (int(known[1]) if known else 1))
        elif step.opcode == "conditional":
            arms = step.named("branch_computations")
            arms += step.named("true_computation") + step.named("false_computation")
            yield from max((list(_walk(module, arm, times)) for arm in arms), key=len)
        elif step.opcode == "call":
            yield from _walk(module, step.named("to_apply")[0], times)
        elif step.opcode not in _FREE and not step.opcode.endswith("-done"):
            yield _kernel(module, module[name], step, times)


def _kernel(
    module: dict[str, _Computation], around: _Computation, step: _Instruction, times: int
) -> Launch:
    kind, inside, results = step.opcode, [step], step.shapes
    if target := re.search(r'custom_call_target="(.*?)"', step.attributes):
        kind = target[1]
        results = results[:1] if kind.startswith("__cu") else results  # the last is scratch space
    if step.opcode == "fusion":
        around = module[step.named("calls")[0]]
        inside = list(around.values())
        reads = sum(_read(around, x) for x in inside if x.opcode == "parameter")
    else:
        reads = sum(_read({step.name: step}, around[name]) for name in set(step.operands))
    traffic = reads + _size(results) - _untouched(around, inside[-1])
    return Launch(step.name, kind, times, traffic, " ".join(results), _sources([step, *inside]))


def _size(shapes: list[str]) -> int:
    return sum(
        math.prod(int(n) for n in lengths.split(",") if n) * int(bits or 8) // 8
        for _, bits, lengths in _ARRAY.findall(" ".join(shapes))
    )


def _read(kernel: _Computation, array: _Instruction) -> int:
    """The bytes of `array` that a kernel reads: a batch's rows, say, and not all the data."""

    def by(user: _Instruction) -> int:
        if user.opcode == "bitcast":
            return _read(kernel, user)
        if user.operands[0] == array.name and user.opcode in _READS_PART:
            return _size(user.shapes)
        is_written = user.operands[0] == array.name and user.opcode in _WRITES_PART
        return 0 if is_written else _size(array.shapes)

    parts = [by(user) for user in kernel.values() if array.name in user.operands]
    return min(sum(parts), _size(array.shapes)) if parts else _size(array.shapes)


def _untouched(kernel: _Computation, result: _Instruction) -> int:
    """The bytes of a result that an update in place leaves alone."""
    if result.opcode in ("tuple", "bitcast"):
        return sum(_untouched(kernel, kernel[name]) for name in result.operands)
    if result.opcode not in _WRITES_PART:
        return 0
    update = kernel[result.operands[_WRITES_PART[result.opcode]]]
    return _size(result.shapes) - _size(update.shapes)


def _sources(steps: list[_Instruction]) -> list[str]:
    paths = re.findall(r'op_name="(.*?)"', " ".join(step.attributes for step in steps))
    names = dict.fromkeys(path.rpartition("/")[2] for path in paths)
    return [name for name in names if name.isidentifier() and name != "closed_call"]
