"""Prints, as JSON, the table and the extension chain of each PJRT plugin on the command line."""

import ctypes
import json
import sys


class Extension(ctypes.Structure):
    _fields_ = (("struct_size", ctypes.c_size_t), ("type", ctypes.c_int), ("next", ctypes.c_void_p))


def describe(path):
    get_api = ctypes.CDLL(path).GetPjrtApi
    get_api.restype = ctypes.POINTER(ctypes.c_uint64)
    api = get_api()
    table = api[: api[0] // 8]
    address, table[1], chain = table[1], None, []
    while address:
        node = Extension.from_address(address)
        chain.append(node.type)
        address = node.next
    return {"table": table, "chain": chain}


if __name__ == "__main__":
    print(json.dumps([describe(path) for path in sys.argv[1:]]))
