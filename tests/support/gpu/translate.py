"""Turn a kernel's PTX into C statements for runtime.c, one for each instruction.

Every register is a u64 that holds the value's bits. An instruction or a modifier that is not known here
raises NotImplementedError.
"""

import re

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ROUNDINGS = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_SPECIAL = {"%tid.x": "thread", "%ctaid.x": "block", "shared": "0"}
_TYPE = re.compile(r"[bus](8|16|32|64)|f32|f64|pred")
RULES = {}


def rule(names, modifiers=""):
    """Register how these instructions are translated, with the modifiers that the rule takes account of."""

    def register(function):
        RULES.update(dict.fromkeys(names.split(), (function, set(modifiers.split()))))
        return function

    return register


class Instruction:
    def __init__(self, text, line, registers):
        parts = re.fullmatch(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", text)
        self.negation, self.predicate, spelling, operands = parts.groups()
        self.name, *suffixes = spelling.split(".")
        self.line, self.registers = line, registers
        self.operands = re.findall(r"\{.*?\}|[^,\s]+", operands)
        self.modifiers = [suffix for suffix in suffixes if not _TYPE.fullmatch(suffix)]
        # As C types. Untyped bits are unsigned, and the last type is that of the sources.
        self.types = [s.replace("pred", "u8").replace("b", "u") for s in suffixes if _TYPE.fullmatch(s)]
        self.type = self.types[-1] if self.types else "u32"
        self.is_real, self.width = self.type[0] == "f", int(self.type[1:])

    def bits(self, operand):
        if operand in _SPECIAL:
            return _SPECIAL[operand]
        if re.fullmatch(r"%?[a-z]+\d*", operand):
            return f"r[{self.registers.setdefault(operand, len(self.registers))}]"
        if operand.startswith("0f"):
            return f"0x{operand[2:]}u"
        return f"{int(operand.rstrip('U'), 0) % 2**64}ull"

    def value(self, index, kind=None):
        bits, kind = self.bits(self.operands[index]), kind or self.type
        return f"to_{kind}({bits})" if kind[0] == "f" else f"(({kind}){bits})"

    __getitem__ = value

    def result(self, expression, kind=None):
        kind = kind or self.type
        return f"{self.bits(self.operands[0])} = {f'bits_of_{kind}' if kind[0] == 'f' else f'({kind})'}({expression});"

    def members(self, index):
        """The registers of a vector operand, or the one of any other."""
        return [self.bits(member) for member in re.findall(r"[^{},\s]+", self.operands[index])]

    def pointer(self, index, count=1):
        """Statements that point `p` at a memory operand, or stop the thread if it may not touch it."""
        base, _, offset = self.operands[index][1:-1].partition("+")
        space = "shared" if "shared" in self.modifiers else "global"  # no rule makes a generic address of a shared one
        at = f"{space}_at({self.bits(base)} + {offset or 0}, {count * self.width // 8})"
        return f"{self.type.replace('f', 'u')} *p = {at}; if (!p) STOP({self.line}, FAULTED)"


@rule("ret")
def _return(i):
    return "return FINISHED;"


@rule("bra", "uni")
def _branch(i):
    return f"goto {i.operands[0].replace('$', '')};"


@rule("bar", "sync")
def _barrier(i):
    assert i.operands == ["0"]
    return f"PAUSE({i.line}, AT_BARRIER)"


@rule("shfl", "sync bfly")
def _shuffle(i):
    assert i.operands[3:] == ["31", "-1"], "only whole warps"
    return f"offered[lane] = {i[1]}; PAUSE({i.line}, AT_SHUFFLE) {i.result(f'shuffled[lane ^ {i[2]} % WARP]')}"


@rule("mma", "sync aligned m8n8k16 row col")
def _matrix_product(i):
    assert i.modifiers == ["sync", "aligned", "m8n8k16", "row", "col"] and i.types == ["s32", "s8", "s8", "s32"]
    (a,), (b,), (c0, c1), (d0, d1) = (i.members(index) for index in (1, 2, 3, 0))
    offer = f"offer_fragments(lane, {a}, {b}, {c0}, {c1}); PAUSE({i.line}, AT_PRODUCT)"
    return f"{offer} {d0} = result_fragment(lane, 0); {d1} = result_fragment(lane, 1);"


@rule("ld", "param global shared v2 v4")
def _load(i):
    if "param" in i.modifiers:
        return i.result(f"parameters[{i.operands[1][:-1].rpartition('_')[2]}]")
    targets = i.members(0)
    return i.pointer(1, len(targets)) + "".join(f" {target} = p[{n}];" for n, target in enumerate(targets))


@rule("st", "global shared v2 v4")
def _store(i):
    sources = i.members(1)
    return i.pointer(0, len(sources)) + "".join(f" p[{n}] = {source};" for n, source in enumerate(sources))


@rule("atom", "global add")
def _atomic_add(i):
    assert not i.is_real
    return f"{i.pointer(1)} {i.type} before = *p; *p += {i[2]}; {i.result('before')}"


@rule("mov cvta", "global to")
def _move(i):
    """Also joins the parts of a vector into a register, or splits one into them."""
    targets, sources = i.members(0), i.members(1)
    part = i.width // max(len(targets), len(sources))
    whole = " | ".join(f"({source} & low_bits({part})) << {n * part}" for n, source in enumerate(sources))
    if len(targets) == 1:
        return f"{targets[0]} = {whole};"
    return "".join(f"{target} = {sources[0]} >> {n * part} & low_bits({part});" for n, target in enumerate(targets))


@rule("cvt", "rn sat rni rzi rmi rpi")
def _convert(i):
    target, value = i.types[0], i[1]
    for rounding in _ROUNDINGS.keys() & i.modifiers:
        value = f"{_ROUNDINGS[rounding]}({value})"
    if "sat" in i.modifiers:
        assert target == "f32"
        value = f"fmin(fmax({value}, 0), 1)"
    if i.is_real and target[0] != "f":  # saturates, and NaN becomes 0
        bits = int(target[1:])
        low, high = (0, 2**bits - 1) if target[0] == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        value = f"isnan({value}) ? 0 : (s128)fmin(fmax({value}, {low}.L), {high}.L)"
    return i.result(value, target)


@rule("setp", "eq ne lt le gt ge equ neu ltu leu gtu geu nan num")
def _compare(i):
    (how,) = i.modifiers
    unordered = f"isunordered({i[1]}, {i[2]})" if i.is_real else "0"
    if how in ("nan", "num"):
        return i.result(f"{unordered} == {int(how == 'nan')}", "u8")
    return i.result(f"{unordered} ? {int(len(how) == 3)} : {i[1]} {_COMPARISONS[how[:2]]} {i[2]}", "u8")


@rule("selp")
def _select(i):
    return i.result(f"{i.value(3, 'u8')} ? {i[1]} : {i[2]}")


@rule("add sub div rem and or xor", "rn")
def _arithmetic(i):
    # Without ".rn", the assembler would be free to fuse a multiply and an add.
    assert not i.is_real or i.modifiers == ["rn"]
    expression = f"{i[1]} {_OPERATORS[i.name]} {i[2]}"
    if i.name in ("div", "rem") and not i.is_real:  # a GPU does not trap, and the compiler may divide ahead of a test
        expression = f"{i[2]} ? {expression} : -1"
    return i.result(expression)


@rule("mul mad", "rn lo hi wide")
def _multiply(i):
    if i.is_real:
        return _arithmetic(i)
    double = f"{i.type[0]}{2 * i.width}"
    kind = double if "wide" in i.modifiers else i.type
    product = f"(({double}){i[1]} * {i[2]} >> {i.width if 'hi' in i.modifiers else 0})"
    return i.result(f"{product} + {i.value(3, kind)}" if i.name == "mad" else product, kind)


@rule("fma", "rn rm")
def _fused(i):
    return i.result(f"{'fma_down' if 'rm' in i.modifiers else 'fma'}({i[1]}, {i[2]}, {i[3]})")


@rule("dp4a")
def _dot(i):
    left, right = (f"{kind[0]}8" for kind in i.types)
    products = [f"({left})({i[1]} >> {shift}) * ({right})({i[2]} >> {shift})" for shift in (0, 8, 16, 24)]
    return i.result(" + ".join([*products, i[3]]))


@rule("prmt")
def _permute(i):
    return i.result(f"permuted({i[1]}, {i[2]}, {i[3]})")


@rule("neg")
def _negate(i):
    return i.result(f"-{i[1]}")


@rule("not")
def _invert(i):
    return i.result(f"{'!' if i.width == 8 else '~'}{i[1]}")


@rule("abs")
def _magnitude(i):
    return i.result(f"fabs({i[1]})" if i.is_real else f"{i[1]} < 0 ? -{i[1]} : {i[1]}")


@rule("min max")
def _choose(i):
    comparison = "<" if i.name == "min" else ">"
    return i.result(f"f{i.name}({i[1]}, {i[2]})" if i.is_real else f"{i[1]} {comparison} {i[2]} ? {i[1]} : {i[2]}")


@rule("sqrt rcp", "rn")
def _root_or_inverse(i):
    return i.result(f"sqrt({i[1]})" if i.name == "sqrt" else f"1 / {i[1]}")


@rule("ex2", "approx ftz")
def _power_of_two(i):
    """The one instruction whose bits may differ from a GPU's."""
    return i.result(f"exp2({i[1]})")


@rule("shl shr")
def _shift(i):
    count, beyond = i.value(2, "u32"), f"{i[1]} >> {i.width - 1}" if i.type[0] == "s" else "0"
    return i.result(f"{count} >= {i.width} ? {beyond} : {i[1]} {'<<' if i.name == 'shl' else '>>'} {count}")


@rule("bfi")
def _insert_field(i):
    start, mask = i.value(3, "u8"), f"(low_bits({i.value(4, 'u8')}) << {i.value(3, 'u8')})"
    return i.result(f"{i[2]} & ~{mask} | (u64){i[1]} << {start} & {mask}")


def instructions(ptx):
    """The labels and instructions of the entry point."""
    body = ptx[ptx.index("{", ptx.index(".entry")) :]
    lines = (line.partition("//")[0].strip().rstrip(";") for line in body.splitlines())
    return [line for line in lines if line not in ("", "{", "}") and not line.startswith((".reg", ".pragma"))]


def translate(ptx):
    """The C statements, and how many registers they use. Lines count from 1."""
    registers, statements = {}, []
    for line, text in enumerate(instructions(ptx), 1):
        if text.endswith(":"):
            statements.append(f"{text.replace('$', '')};")
            continue
        instruction = Instruction(text, line, registers)
        function, modifiers = RULES.get(instruction.name, (None, set()))
        if function is None or not modifiers.issuperset(instruction.modifiers):
            raise NotImplementedError(text)
        guard = instruction.predicate and f"if ({instruction.negation}{instruction.bits(instruction.predicate)}) "
        statements.append(f"{guard or ''}{{ {function(instruction)} }}")
    return "\n".join(statements), len(registers)
