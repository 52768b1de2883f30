"""The simulator's control functions, as loaded in this process."""

import ctypes
import functools
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p

_SIGNATURES = {
    "sim_set": (None, c_char_p, c_int64),
    "sim_plant": (None, c_char_p, c_int64, c_int, c_bool),
    "sim_clear_faults": (None,),
    "sim_report": (None, c_char_p),
    "sim_counters": (c_char_p,),
    "sim_take_violations": (c_char_p,),
    "sim_load_kernel": (None, c_int),
    "sim_borrow": (c_bool, c_void_p, c_size_t, c_int, c_void_p),
    "sim_release": (None, c_void_p),
    "sim_wrap_handler": (c_void_p, c_void_p),
}


@functools.cache
def load() -> ctypes.CDLL:
    """Opens the driver by name, as the product does, so that both get the same copy."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
        for name, (result, *parameters) in _SIGNATURES.items():
            function = getattr(driver, name)
            function.restype, function.argtypes = result, parameters
    except (OSError, AttributeError) as error:
        raise RuntimeError("start this process with the variables of sim.environment()") from error
    return driver
