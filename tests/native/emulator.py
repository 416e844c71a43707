"""Stands in for `machine.load` and `machine.entry_point`, and runs AArch64 code on this process's memory."""

import ctypes
import io
import struct

import numpy as np
from elftools.elf.elffile import ELFFile
from unicorn import UC_ARCH_ARM64, UC_HOOK_CODE, UC_HOOK_MEM_UNMAPPED, UC_MODE_ARM, UC_PROT_ALL, Uc
from unicorn import arm64_const as arm
from unicorn.unicorn_const import UC_TLB_VIRTUAL

from bridge._processor import machine

_CHUNK = 2**26  # of addresses, which are mapped when the code first reaches them
_HOST, _END, _STACK = 0x1000, 0x1004, 0x100000  # the emulator's own memory, below any of the process's
_RETURN = struct.pack("<I", 0xD65F03C0)
_CALLS, _QUARTERS = (282, 283), {264: 0, 266: 16, 268: 32, 269: 48}  # relocations; the latter of an address


def load(ir, target, symbol):
    """The object must need nothing from outside itself."""
    code = machine.object_code(ir, target, jit=True)
    elf, image = ELFFile(io.BytesIO(code)), np.frombuffer(bytearray(code), np.uint8)
    symbols = list(elf.get_section_by_name(".symtab").iter_symbols())

    def address(entry):
        assert entry["st_shndx"] != "SHN_UNDEF", f"the code calls {entry.name}"
        return image.ctypes.data + elf.get_section(entry["st_shndx"])["sh_offset"] + entry["st_value"]

    for section in elf.iter_sections("SHT_RELA"):
        patched = elf.get_section(section["sh_info"])
        for relocation in section.iter_relocations() if "text" in patched.name else ():
            place, kind = patched["sh_offset"] + relocation["r_offset"], relocation["r_info_type"]
            value = address(symbols[relocation["r_info_sym"]]) + relocation["r_addend"]
            if kind in _CALLS:
                bits = (value - image.ctypes.data - place) // 4 % 2**26
            else:
                bits = (value >> _QUARTERS[kind]) % 2**16 << 5
            image[place : place + 4].view(np.uint32)[0] |= bits
    return address(next(entry for entry in symbols if entry.name == symbol)), image


def enter(model, unlocks, step, *table):
    cpu, entries = Uc(UC_ARCH_ARM64, UC_MODE_ARM), (ctypes.c_uint64 * len(table))(*table)
    cpu.ctl_set_cpu_model(arm.UC_CPU_ARM64_MAX)
    cpu.ctl_set_tlb_mode(UC_TLB_VIRTUAL)
    cpu.mem_map(0, _STACK)
    cpu.mem_write(_HOST, _RETURN)

    def share(cpu, access, address, size, *_):
        mapped = {start for start, _, _ in cpu.mem_regions()}
        for start in {address - address % _CHUNK, address + size - (address + size) % _CHUNK} - mapped:
            cpu.mem_map_ptr(start, _CHUNK, UC_PROT_ALL, start)
        return address >= _CHUNK

    def call_host(cpu, *_):
        step(ctypes.c_int32(cpu.reg_read(arm.UC_ARM64_REG_W1)).value)
        cpu.reg_write(arm.UC_ARM64_REG_X0, 0)

    cpu.hook_add(UC_HOOK_MEM_UNMAPPED, share)
    cpu.hook_add(UC_HOOK_CODE, call_host, begin=_HOST, end=_HOST)
    share(cpu, None, model, 4)
    registers = {"X0": ctypes.addressof(entries), "X1": _HOST, "LR": _END, "SP": _STACK, "CPACR_EL1": 3 << 20}
    for name, value in registers.items():
        cpu.reg_write(getattr(arm, f"UC_ARM64_REG_{name}"), value)
    cpu.emu_start(model, _END)
    return cpu.reg_read(arm.UC_ARM64_REG_W0)
