"""A stand-in for NVIDIA's driver library, without which vLLM's compiled modules cannot be imported.

It is a shared object with no code, written here so that no compiler is needed. Its symbols are absolute addresses of
Python callbacks.
"""

import ctypes
import os
import struct
import sys
from pathlib import Path

_SONAME = "libcuda.so.1"
_CUDA_ERROR_NO_DEVICE = 100
_DRIVER_VERSION = 13000

_FILE_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_DYNAMIC_ENTRY = struct.Struct("<qQ")
_SEGMENT_COUNT = 3
# These names and numbers are those of the ELF specification.
_ET_DYN = 3
_PT_LOAD = 1
_PT_DYNAMIC = 2
_PT_GNU_STACK = 0x6474E551
_PF_READ_WRITE = 6
_GLOBAL_FUNCTION = 0x12
_SHN_ABS = 0xFFF1
_DT_NULL = 0
_DT_HASH = 4
_DT_STRTAB = 5
_DT_SYMTAB = 6
_DT_STRSZ = 10
_DT_SYMENT = 11
_DT_SONAME = 14


def _report_version(version_address: int) -> int:
    ctypes.c_int.from_address(version_address).value = _DRIVER_VERSION
    return 0


_no_device = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: _CUDA_ERROR_NO_DEVICE)
_FUNCTIONS = {
    "cuDriverGetVersion": ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(_report_version),
    "cuGetProcAddress_v2": _no_device,
    "cuInit": _no_device,
    "cuPointerGetAttribute": _no_device,
    "cuTensorMapEncodeTiled": _no_device,
}


def load_driver_stub() -> None:
    """From now on, whatever needs `libcuda.so.1` in this process gets the stub, unless the real one is loaded."""
    addresses = {name: ctypes.cast(function, ctypes.c_void_p).value or 0 for name, function in _FUNCTIONS.items()}
    descriptor = os.memfd_create(_SONAME)  # it stays open, so that no other library is ever loaded by the same path
    os.write(descriptor, _shared_object(addresses))
    ctypes.CDLL(f"/proc/self/fd/{descriptor}", ctypes.RTLD_GLOBAL)


def _shared_object(addresses: dict[str, int]) -> bytes:
    """A 64-bit little-endian ELF file: its headers, then the symbols, the dynamic section, the hash table and names."""
    names = b"\0" + _SONAME.encode() + b"\0"
    symbols = bytes(_SYMBOL.size)
    for name, address in addresses.items():
        symbols += _SYMBOL.pack(len(names), _GLOBAL_FUNCTION, 0, _SHN_ABS, address, 0)
        names += name.encode() + b"\0"
    # The hash table has one bucket, whose chain runs from the last symbol to the first.
    last_symbol = len(addresses)
    hash_words = [1, last_symbol + 1, last_symbol, 0, *range(last_symbol)]
    hash_table = struct.pack(f"<{len(hash_words)}I", *hash_words)

    symbols_at = _FILE_HEADER.size + _SEGMENT_COUNT * _SEGMENT.size
    dynamic_at = symbols_at + len(symbols)
    entries = {_DT_SONAME: 1, _DT_SYMTAB: symbols_at, _DT_SYMENT: _SYMBOL.size, _DT_STRSZ: len(names)}
    dynamic_bytes = (len(entries) + 3) * _DYNAMIC_ENTRY.size
    hash_at = dynamic_at + dynamic_bytes
    names_at = hash_at + len(hash_table)
    entries |= {_DT_HASH: hash_at, _DT_STRTAB: names_at, _DT_NULL: 0}
    dynamic = b"".join(_DYNAMIC_ENTRY.pack(tag, value) for tag, value in entries.items())

    segments = [
        _segment(_PT_LOAD, 0, names_at + len(names), alignment=os.sysconf("SC_PAGE_SIZE")),
        _segment(_PT_DYNAMIC, dynamic_at, dynamic_bytes),
        _segment(_PT_GNU_STACK, 0, 0),
    ]
    return b"".join([_file_header(), *segments, symbols, dynamic, hash_table, names])


def _file_header() -> bytes:
    with Path(sys.executable).open("rb") as python:
        identification, _, machine, version, *_ = _FILE_HEADER.unpack(python.read(_FILE_HEADER.size))
    size = _FILE_HEADER.size
    return _FILE_HEADER.pack(
        identification, _ET_DYN, machine, version, 0, size, 0, 0, size, _SEGMENT.size, _SEGMENT_COUNT, 0, 0, 0
    )


def _segment(kind: int, start: int, size: int, alignment: int = 8) -> bytes:
    return _SEGMENT.pack(kind, _PF_READ_WRITE, start, start, start, size, size, alignment)
