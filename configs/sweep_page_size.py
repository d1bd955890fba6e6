"""What do larger pages cost? Simulated conversations in a pool of fixed bytes, which half-empty pages waste."""

from mirjax.simulation import LogNormal


def get_config() -> dict:
    return {
        "target": "simulator",
        "trace": {
            "count": 600,
            "rate": 20,
            "turns": 4,
            "turn_gap_s": 3,
            "prompt_tokens": LogNormal(128, most=1024),
            "output_tokens": LogNormal(64, most=512),
        },
        "grid": {"page_size": [8, 16, 32, 64, 128, 256, 512], "cache_bytes": [2 << 30, 4 << 30]},
        "plot_metrics": ["hit_rate", "computed_tokens", "first_token_s.p99"],
    }
