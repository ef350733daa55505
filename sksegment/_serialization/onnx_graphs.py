"""Tracing of the two graphs of an ONNX file: the bare network, and the steps around it.

The network is traced once, on its own. The steps are traced around a placeholder operator, which
is then replaced by the network's nodes. So both graphs use the same initializers.
"""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from sksegment._base.export import EXAMPLE_SIZES, ExportModule
from sksegment._utils.types import Size
from sksegment.runtime._file import NETWORK_PREFIX

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto

_PLACEHOLDER_DOMAIN = "sksegment"


@dataclass(frozen=True)
class TracedGraphs:
    #: The model with the documented input and outputs.
    complete: "ModelProto"
    #: The bare network, without the initializers that it shares with `complete`.
    network: "ModelProto"


class _BareNetwork(nn.Module):
    """Takes the (n, *size, bands) pixels that a backend receives, as float32."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> Tensor | tuple[Tensor, ...]:
        output = self.network(pixels.movedim(-1, 1))
        return output if isinstance(output, Tensor) else tuple(output)


class _NetworkPlaceholder(nn.Module):
    """One operator with outputs like `example_output`. A map has the size of the input.

    Other outputs are declared with their example's shape, on which callers must not depend if it
    varies with the input.
    """

    def __init__(self, example_output: Any) -> None:
        super().__init__()
        self._output_type = None if isinstance(example_output, Tensor) else type(example_output)
        arrays = [example_output] if self._output_type is None else list(example_output)
        self._dtypes = [array.dtype for array in arrays]
        self._shapes = [tuple(array.shape) for array in arrays]

    def forward(self, images: Tensor) -> Any:
        shapes = [
            (images.shape[0], shape[1], *images.shape[2:])
            if len(shape) == images.ndim
            else (images.shape[0], *shape[1:])
            for shape in self._shapes
        ]
        outputs = torch.onnx.ops.symbolic_multi_out(
            f"{_PLACEHOLDER_DOMAIN}::Network",
            [images.movedim(1, -1)],
            dtypes=self._dtypes,
            shapes=shapes,
            version=1,
        )
        return outputs[0] if self._output_type is None else self._output_type(*outputs)


def trace_graphs(module: ExportModule, example_output: Any, band_count: int) -> TracedGraphs:
    """Trace `module`, in which a placeholder replaces the network."""
    network = _BareNetwork(module.network)
    module.network = _NetworkPlaceholder(example_output)
    example, dynamic_axes = module.make_example_input()
    complete = _trace_module(module, example, dynamic_axes, "images", module.output_names)
    output_names = getattr(example_output, "_fields", ["logits"])

    def trace_network(size: Size | None) -> "ModelProto":
        pixels = torch.zeros(2, *(size or EXAMPLE_SIZES[module.spatial_axes]), band_count)
        axes = range(1 if size else 1 + module.spatial_axes)
        return _trace_module(network, pixels, axes, "pixels", output_names)

    try:
        bare = trace_network(module.fixed_size)
    except torch.onnx.OnnxExporterError:
        # A user's module may accept only the size that the Pipeline's `Resize` gives it.
        resized_size = _find_constant_input_size(complete.graph)
        if module.fixed_size or not resized_size:
            raise
        bare = trace_network(resized_size)
    _insert_network(complete, bare)
    return TracedGraphs(complete, bare)


def _trace_module(
    module: nn.Module,
    example: Tensor,
    dynamic_axes: Iterable[int],
    input_name: str,
    output_names: Sequence[str],
) -> "ModelProto":
    with warnings.catch_warnings(action="ignore", category=FutureWarning), torch.no_grad():
        program = torch.onnx.export(
            module.eval(),
            (example,),
            input_names=[input_name],
            output_names=list(output_names),
            dynamic_shapes=(dict.fromkeys(dynamic_axes, torch.export.Dim.DYNAMIC),),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    # The exporter notes a stack trace on each node, which would ship the user's file paths.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    program.model.graph.metadata_props.clear()
    return program.model_proto


def _find_placeholder_index(graph: "GraphProto") -> int:
    return [node.domain for node in graph.node].index(_PLACEHOLDER_DOMAIN)


def _find_constant_input_size(graph: "GraphProto") -> Size | None:
    """Return the size of the placeholder's input, unless it depends on the graph's input."""
    name = graph.node[_find_placeholder_index(graph)].input[0]
    shapes = {value.name: value.type.tensor_type.shape for value in graph.value_info}
    size = tuple(axis.dim_value for axis in shapes[name].dim[1:-1]) if name in shapes else ()
    return size if size and all(size) else None


def _insert_network(model: "ModelProto", network: "ModelProto") -> None:
    """Replace the placeholder in `model` with `network`, whose initializers move to `model`."""
    from onnx import compose, helper

    compose.add_prefix(network, NETWORK_PREFIX, rename_functions=False, inplace=True)
    graph = model.graph
    index = _find_placeholder_index(graph)
    placeholder = graph.node[index]
    nodes = [
        *graph.node[:index],
        helper.make_node("Identity", placeholder.input, [network.graph.input[0].name]),
        *network.graph.node,
        *(
            helper.make_node("Identity", [output.name], [name])
            for output, name in zip(network.graph.output, placeholder.output, strict=True)
        ),
        *graph.node[index + 1 :],
    ]
    del graph.node[:]
    graph.node.extend(nodes)
    graph.initializer.extend(network.graph.initializer)
    del network.graph.initializer[:]
    # These shapes may derive from the placeholder's. A runtime infers the true ones.
    del graph.value_info[:]
    model.functions.extend(network.functions)
    versions = {
        entry.domain: entry.version for entry in (*model.opset_import, *network.opset_import)
    }
    del versions[_PLACEHOLDER_DOMAIN]
    del model.opset_import[:]
    model.opset_import.extend(helper.make_opsetid(*item) for item in versions.items())
