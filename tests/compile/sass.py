"""A GPU kernel's machine code, as nvdisasm prints it."""

import dataclasses
import re

_LABEL = re.compile(r"(\.L_x_\d+):")
_INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]+\*/\s+(?:@!?U?P\w+\s+)?(\S+?)(?:\s+(.*?))?\s*;")


@dataclasses.dataclass(frozen=True)
class Instruction:
    opcode: str  # With its modifiers, such as "LDG.E.128".
    operands: str
    labels: tuple[str, ...]

    @property
    def branch_target(self):
        found = self.opcode.startswith("BRA") and re.search(r"\.L_x_\d+", self.operands)
        return found[0] if found else None


class Code(tuple):
    """Consecutive instructions. A warp issues each once, so the length counts warp instructions."""

    def matching(self, pattern):
        """The instructions whose opcode starts with a regular expression."""
        return Code(each for each in self if re.match(pattern, each.opcode))

    @property
    def loops(self):
        """The stretch from the target of each backward branch to that branch, shortest first."""
        places = {label: at for at, each in enumerate(self) for label in each.labels}
        spans = ((places.get(each.branch_target, at), at) for at, each in enumerate(self))
        loops = (Code(self[first : last + 1]) for first, last in spans if first < last)
        return sorted(loops, key=len)

    def innermost_loop_with(self, pattern):
        return next(loop for loop in self.loops if loop.matching(pattern))


def parse(listing):
    instructions, labels = [], ()
    for line in listing.splitlines():
        if label := _LABEL.match(line):
            labels += (label[1],)
        elif (found := _INSTRUCTION.match(line)) and found[1] != "NOP":
            instructions.append(Instruction(found[1], found[2] or "", labels))
            labels = ()
    assert instructions, "nvdisasm's listing has another form now"
    return Code(instructions)
