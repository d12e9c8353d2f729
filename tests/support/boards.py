"""Emulated microcontrollers, and what it takes to run a C program on each."""

import subprocess

from tests.support.exporting import STRICT, tool
from tests.support.paths import ROOT

_BOARD = ROOT / "examples/board"
_ARM = [
    "-mthumb",
    _BOARD / "start.c",
    "-T",
    _BOARD / "board.ld",
    "-nostartfiles",
    "--specs=nano.specs",
    "--specs=nosys.specs",
]
_RISC_V = [
    *("-march=rv32imac", "-mabi=ilp32", "--specs=picolibc.specs", "--oslib=semihost", "--crt0=semihost"),
    "-Wl,--defsym=__flash=0x80000000,--defsym=__flash_size=0x400000,--defsym=__ram=0x80400000,--defsym=__ram_size=0x400000",
    "-Wl,--defsym=__stack_size=0x4000",
]
# By name: the compiler with its flags, and the emulator with its board. The M0's code runs on an M3, where start.c
# makes an unaligned access a fault.
BOARDS = {
    "cortex-m4": (
        ["arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16", *_ARM],
        ["qemu-system-arm", "-M", "mps2-an386"],
    ),
    "cortex-m0": (["arm-none-eabi-gcc", "-mcpu=cortex-m0", *_ARM], ["qemu-system-arm", "-M", "mps2-an385"]),
    "risc-v": (["riscv64-unknown-elf-gcc", *_RISC_V], ["qemu-system-riscv32", "-M", "virt", "-bios", "none"]),
}
# With -icount, each instruction takes one nanosecond of the board's time.
_EMULATION = "-display none -nic none -monitor none -serial none -semihosting -icount shift=0 -kernel"


def run_on(board, sources, image, *flags):
    """The program's exit status, and what it printed."""
    (compiler, *building), (emulator, *running) = BOARDS[board]
    sections = "-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections"
    command = [tool(compiler), *STRICT, "-O2", *sections, *building, *flags, *sources, "-lm", "-o", image]
    built = subprocess.run(command, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    done = subprocess.run(
        [tool(emulator), *running, *_EMULATION.split(), image], capture_output=True, text=True, timeout=600
    )
    return done.returncode, done.stdout + done.stderr


def assert_selftest_passes_on(board, folder, *flags):
    status, output = run_on(board, sorted(folder.glob("*.c")), folder / "selftest.elf", *flags)
    assert status == 0 and "OK: 0 of" in output, output
