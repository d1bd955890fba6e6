"""Pure, jitted array functions for LLM inference. They know nothing of the engine."""

from mirjax_kernels.attention.api import paged_attention, sink_attention
from mirjax_kernels.attention.layout import AttentionShape, RaggedBatch, pages_dtype, pages_shape
from mirjax_kernels.attention.reference import dense_reference
from mirjax_kernels.attention.selection import IMPLEMENTATIONS, Choice, choose_implementation
from mirjax_kernels.experts.api import routed_experts
from mirjax_kernels.experts.weights import MXFP4_BLOCK, ExpertWeights

__all__ = [
    "IMPLEMENTATIONS",
    "MXFP4_BLOCK",
    "AttentionShape",
    "Choice",
    "ExpertWeights",
    "RaggedBatch",
    "choose_implementation",
    "dense_reference",
    "paged_attention",
    "pages_dtype",
    "pages_shape",
    "routed_experts",
    "sink_attention",
]
