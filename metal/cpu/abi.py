"""The structs of kernels.h. They point into arrays without keeping them alive."""

import functools
from ctypes import CFUNCTYPE, POINTER, Structure, c_float, c_int, c_uint8, c_void_p, pointer
from typing import Any

from numpy.typing import NDArray

from metal import codec as turboquant
from metal.cpu import weights

_LAYER_MATRICES = ("query", "key", "value", "output")


class CMatrix(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("codes", "scales", "offsets", "bias")),
        *((name, c_int) for name in ("outputs", "inputs", "bits", "group", "scale_type")),
        ("gain", c_float),
    )


class CNorm(Structure):
    _fields_ = (("weight", c_void_p), ("bias", c_void_p), ("epsilon", c_float))


class CMlp(Structure):
    _fields_ = (*((name, CMatrix) for name in ("gate", "up", "down")), ("uses_gelu", c_int))


class CLayer(Structure):
    _fields_ = (
        *((name, CNorm) for name in ("attention_norm", "mlp_norm")),
        *((name, CMatrix) for name in (*_LAYER_MATRICES, "router")),
        ("mlp", CMlp),
    )


class CReadyExpert(Structure):
    _fields_ = (("expert", c_int), ("slot", c_int))


Request = CFUNCTYPE(c_int, c_int, c_void_p, c_void_p, c_int)
Collect = CFUNCTYPE(c_int, POINTER(CReadyExpert))


class CExperts(Structure):
    _fields_ = (
        ("first", CMlp),
        ("count", c_int),
        ("active", c_int),
        ("request", Request),
        ("collect", Collect),
    )


class CStack(Structure):
    _fields_ = (
        ("layers", POINTER(CLayer)),
        *((name, c_int) for name in ("depth", "head_size")),
        ("rope_base", c_float),
        ("experts", POINTER(CExperts)),
    )


class CCodebook(Structure):
    _fields_ = (("bits", c_int), ("steps", c_uint8 * 256), ("bounds", c_float * 255))


class CCodec(Structure):
    _fields_ = (
        ("size", c_int),
        *((name, POINTER(c_float)) for name in ("rotation", "inverse")),
        *((name, CCodebook) for name in ("keys", "values")),
    )


class CSequence(Structure):
    _fields_ = (
        ("pages", POINTER(c_void_p)),
        *((name, c_int) for name in ("past", "rows", "packed")),
        ("sinks", c_void_p),
    )


def address(array: NDArray[Any] | None) -> c_void_p:
    return c_void_p(None if array is None else array.ctypes.data)


def matrix(source: weights.Matrix | None) -> CMatrix:
    if source is None:
        return CMatrix()
    arrays = (source.codes, source.scales, source.offsets, source.bias)
    sizes = source.outputs, source.inputs, source.bits, source.group
    return CMatrix(*map(address, arrays), *sizes, source.scale_type, source.gain)


def norm(source: weights.Norm) -> CNorm:
    return CNorm(address(source.weight), address(source.bias), source.epsilon)


def mlp(source: weights.Mlp) -> CMlp:
    return CMlp(matrix(source.gate), matrix(source.up), matrix(source.down), source.uses_gelu)


def layer(source: weights.Layer) -> CLayer:
    matrices = (matrix(getattr(source, name)) for name in _LAYER_MATRICES)
    rest = (
        (CMatrix(), mlp(source.mlp)) if isinstance(source.mlp, weights.Mlp) else (matrix(source.mlp), CMlp())
    )
    return CLayer(norm(source.attention_norm), norm(source.mlp_norm), *matrices, *rest)


@functools.cache
def codec(source: turboquant.KVCodec) -> CCodec:
    """Unlike the other structs, this one owns copies of its arrays."""
    rotations = ((c_float * source.size**2)(*each.ravel()) for each in (source.rotation, source.rotation.T))
    books = (CCodebook(b.bits, tuple(b.steps), tuple(b.bounds)) for b in (source.keys, source.values))
    return CCodec(source.size, *rotations, *books)


@functools.lru_cache(8)
def codecs(sources: tuple[turboquant.KVCodec, ...]) -> Any:
    """Returns an array of pointers, or NULL if there are no codecs."""
    return (POINTER(CCodec) * len(sources))(*(pointer(codec(each)) for each in sources)) if sources else None
