"""The values that users pass in and get back: sampling parameters, prompts, requests, outputs and errors."""
