"""What an ONNX model says of itself, which applications read through `get_modelmeta`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(frozen=True)
class Metadata:
    """The fields of ONNX Runtime's `ModelMetadata`."""

    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 2**63 - 1
    """The default is what ONNX Runtime gives for none."""
    custom_metadata_map: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, model: ir.Model) -> Metadata:
        def text(given: object) -> str:  # Protobuf gives bytes for what is not UTF-8.
            return given.decode(errors="replace") if isinstance(given, bytes) else str(given or "")

        graph = model.graph
        texts = model.producer_name, graph.name, model.domain, model.doc_string, graph.doc_string
        producer, name, domain, about, about_graph = map(text, texts)
        version = cls.version if model.model_version is None else model.model_version
        own = {text(key): text(value) for key, value in model.metadata_props.items()}
        return cls(producer, name, domain, about, about_graph, version, own)
