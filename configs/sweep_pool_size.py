"""How much cache do conversations need, and how far can host memory stand in for the device's? Simulated."""


def get_config() -> dict:
    return {
        "target": "simulator",
        "trace": {"count": 500, "rate": 8, "turns": 5},
        "page_size": 64,
        "grid": {"num_pages": [256, 512, 1024, 2048, 4096], "host_pages": [0, 512, 2048]},
        "plot_metrics": ["hit_rate", "cached_from.host", "first_token_s.p50", "output_tokens_per_s"],
    }
