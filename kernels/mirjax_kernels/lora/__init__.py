"""Low-rank adapters (LoRA), with one for each row of a batch."""
