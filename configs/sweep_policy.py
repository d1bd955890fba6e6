"""Which policy keeps latency low as the load grows? Simulated, with long prompts that share a few prefixes."""


def get_config() -> dict:
    return {
        "target": "simulator",
        "trace": {"count": 400, "prefix_tokens": 1024, "prefixes": 32},
        "num_pages": 2048,
        "grid": {
            "trace.rate": [5, 10, 20, 40],
            "policy": ["balanced", "latency", "throughput", "prefill_first", "cache_aware"],
        },
        "plot_metrics": ["output_tokens_per_s", "first_token_s.p50", "first_token_s.p99", "per_token_s.p99"],
    }
