"""The trainer's side: the engine's model as a differentiable module, its LoRA adapter, and its exact forward pass."""

from mirjax.training.load import load_model
from mirjax.training.lora import LoRA, lora_tensors, save_lora

__all__ = ["LoRA", "load_model", "lora_tensors", "save_lora"]
