"""Pure, jitted array functions for LLM inference. They know nothing of the engine."""

from mirjax_kernels.attention.api import cross_attention, paged_attention, sink_attention
from mirjax_kernels.attention.layout import AttentionShape, RaggedBatch, pages_dtype, pages_shape
from mirjax_kernels.attention.packed import packed_attention
from mirjax_kernels.attention.quantized import KV_CACHE_DTYPES
from mirjax_kernels.attention.reference import dense_reference
from mirjax_kernels.attention.selection import choose_implementation
from mirjax_kernels.experts.api import ExpertLoras, routed_experts
from mirjax_kernels.grouped.api import grouped_matmul
from mirjax_kernels.grouped.reference import grouped_reference
from mirjax_kernels.grouped.weights import ExpertWeights
from mirjax_kernels.latent.api import latent_attention
from mirjax_kernels.latent.layout import LatentShape, latent_pages_shape
from mirjax_kernels.latent.reference import latent_reference
from mirjax_kernels.latent.selection import LATENT_ATTENTION
from mirjax_kernels.lora.api import LoraRows, LoraWeights, add_lora
from mirjax_kernels.native.library import library as native_library
from mirjax_kernels.native.linear import native_linear
from mirjax_kernels.native.packed import native_packed_attention
from mirjax_kernels.quantized.api import quantized_matmul
from mirjax_kernels.quantized.reference import dequantize_reference
from mirjax_kernels.quantized.weight import MXFP4_BLOCK, Packing, Quantized
from mirjax_kernels.recurrent.api import gated_delta
from mirjax_kernels.recurrent.layout import DeltaState, delta_state_shapes
from mirjax_kernels.recurrent.reference import delta_reference
from mirjax_kernels.selection import IMPLEMENTATIONS, Choice

__all__ = [
    "IMPLEMENTATIONS",
    "KV_CACHE_DTYPES",
    "LATENT_ATTENTION",
    "MXFP4_BLOCK",
    "AttentionShape",
    "Choice",
    "DeltaState",
    "ExpertLoras",
    "ExpertWeights",
    "LatentShape",
    "LoraRows",
    "LoraWeights",
    "Packing",
    "Quantized",
    "RaggedBatch",
    "add_lora",
    "choose_implementation",
    "cross_attention",
    "delta_reference",
    "delta_state_shapes",
    "dense_reference",
    "dequantize_reference",
    "gated_delta",
    "grouped_matmul",
    "grouped_reference",
    "latent_attention",
    "latent_pages_shape",
    "latent_reference",
    "native_library",
    "native_linear",
    "native_packed_attention",
    "packed_attention",
    "paged_attention",
    "pages_dtype",
    "pages_shape",
    "quantized_matmul",
    "routed_experts",
    "sink_attention",
]
