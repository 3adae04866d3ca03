"""Writes an ONNX graph one operator at a time, and caches the result."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from safetensors import SafetensorError, safe_open

from vlm_engine import hub
from vlm_engine.errors import ModelError

Operand = str | float | Sequence[int] | NDArray[Any]
"""The name of a value in the graph, or a constant."""
Dimensions = Sequence[int | str]
"""A string names a size that is chosen at run time."""

_OPSET, _IR_VERSION = 20, 9
_INLINE_BYTES = 1024
_ALIGNMENT = 16384  # The largest page size in use, so that the runtime can map each tensor.


class GraphBuilder:
    """Builds one ONNX graph from a checkpoint's weights.

    Large constants are written straight to a file beside the graph, so only one tensor is in memory at a
    time.
    """

    def __init__(self, checkpoint: Path, target: Path) -> None:
        self._checkpoint = checkpoint
        self._target = target
        self._data_path = target.with_suffix(".weights")
        self._data = self._data_path.open("wb")
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._data.close()

    def weight(self, name: str) -> NDArray[np.float32]:
        """Reads one tensor from the checkpoint."""
        # Opened each time, because every page that was read stays resident until the mapping closes.
        with safe_open(self._checkpoint, "numpy") as tensors:
            return np.asarray(tensors.get_tensor(name), np.float32)

    def input(self, name: str, shape: Dimensions) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        return name

    def output(self, name: str, value: str, shape: Dimensions) -> None:
        self._nodes.append(helper.make_node("Identity", [value], [name]))
        self._outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))

    def op(self, operator: str, *operands: Operand, **attributes: Any) -> str:
        """Adds an ONNX operator and returns the name of its result."""
        result = f"{operator}_{len(self._nodes)}"
        inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
        self._nodes.append(helper.make_node(operator, inputs, [result], **attributes))
        return result

    def constant(self, value: Operand) -> str:
        """Adds a constant and returns its name."""
        array = np.asarray(value)
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        name = f"constant_{len(self._constants)}"
        small = array.nbytes <= _INLINE_BYTES
        self._constants.append(numpy_helper.from_array(array, name) if small else self._external(array, name))
        return name

    def save(self, metadata: Mapping[str, str] | None = None) -> None:
        graph = helper.make_graph(
            self._nodes, self._target.stem, self._inputs, self._outputs, self._constants
        )
        model = helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION
        )
        helper.set_model_props(model, dict(metadata or {}))
        self._data.flush()
        self._target.write_bytes(model.SerializeToString())

    def affine(self, x: str, weight: NDArray[np.float32], bias: NDArray[np.float32]) -> str:
        return self.op("Add", self.op("MatMul", x, weight.T), bias)

    def linear(self, x: str, name: str) -> str:
        return self.affine(x, self.weight(f"{name}.weight"), self.weight(f"{name}.bias"))

    def layer_norm(self, x: str, name: str, epsilon: float) -> str:
        scale, bias = self.weight(f"{name}.weight"), self.weight(f"{name}.bias")
        return self.op("LayerNormalization", x, scale, bias, epsilon=epsilon)

    def attention(self, queries: str, keys: str, values: str, name: str, heads: int) -> str:
        """Multi-head attention with its four projections. Operands are [batch, tokens, width]."""
        head_width = len(self.weight(f"{name}.q_proj.bias")) // heads
        mixed = self.attend(
            self.linear(queries, f"{name}.q_proj"),
            self.linear(keys, f"{name}.k_proj"),
            self.linear(values, f"{name}.v_proj"),
            heads,
            head_width,
        )
        return self.linear(mixed, f"{name}.out_proj")

    def attend(self, queries: str, keys: str, values: str, heads: int, head_width: int) -> str:
        """Scaled dot-product attention on operands that are already projected."""

        def by_head(x: str, order: list[int]) -> str:
            return self.op("Transpose", self.op("Reshape", x, [0, 0, heads, head_width]), perm=order)

        scaled = self.op("Mul", queries, head_width**-0.5)
        scores = self.op("MatMul", by_head(scaled, [0, 2, 1, 3]), by_head(keys, [0, 2, 3, 1]))
        mixed = self.op("MatMul", self.op("Softmax", scores, axis=-1), by_head(values, [0, 2, 1, 3]))
        return self.op("Reshape", self.op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, heads * head_width])

    def tokens(self, feature_map: str) -> str:
        """Reshapes [batch, channels, rows, columns] to [batch, rows * columns, channels]."""
        return self.op("Transpose", self.op("Reshape", feature_map, [0, 0, -1]), perm=[0, 2, 1])

    def _external(self, array: NDArray[Any], name: str) -> TensorProto:
        self._data.write(bytes(-self._data.tell() % _ALIGNMENT))
        tensor = TensorProto(
            name=name,
            dims=array.shape,
            data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
            data_location=TensorProto.EXTERNAL,
        )
        location = {"location": self._data_path.name, "offset": self._data.tell(), "length": array.nbytes}
        for key, value in location.items():
            tensor.external_data.add(key=key, value=str(value))
        self._data.write(array.tobytes())
        return tensor


def cached_graph(name: str, model: Path, build: Callable[[Path, Path], None]) -> Path:
    """Returns the ONNX file that `build(model, file)` writes, building it if it is not cached."""

    def write_graph(folder: Path) -> None:
        try:
            build(model, folder / "model.onnx")
        except (SafetensorError, LookupError, ValueError) as error:
            raise ModelError(
                f"Cannot build {name}: {model} is damaged or another model ({error}). "
                "Run: gatepost models pull"
            ) from error

    return hub.build_once(name, write_graph, key=graph_version(model), source=model) / "model.onnx"


def graph_version(model: Path) -> str:
    """Returns a cache key that changes with this package's source and with the model's files."""
    digest = hashlib.sha256(bytes(model))
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    for file in sorted([*model.glob("*.safetensors"), *model.glob("*.json")]):
        status = file.stat()
        digest.update(f"{file.name} {status.st_size} {status.st_mtime_ns}".encode(errors="replace"))
    return digest.hexdigest()
