"""Builds the engine (`mirjax`) and its kernels (`mirjax_kernels`) as one distribution."""

from pathlib import Path

from setuptools import find_packages, setup

# The newest flax, 0.12.12, allows jax 0.12.2 but fails to import with it.
JAX = ">=0.10.2,<0.12.2"
# What the tests need beside torch, for environments that borrow it from another.
RUNNER = ["pytest>=8", "pytest-xdist>=3.6", "hypothesis>=6.100", "jsonschema>=4", "pydantic>=2"]
# For the notebooks and the plots.
RUNNER += ["ipython>=8", "matplotlib>=3.8"]
# It needs no torch. Scores follow the transformers model of this release.
HARNESS = ["lm_eval>=0.4.13"]
SERVE = ["anyio>=4.4", "fastapi>=0.115", "prometheus-client>=0.20", "pydantic>=2.8", "starlette>=0.40", "uvicorn>=0.30"]
# The server's tests: the real client, bodies drawn from a schema, and what the harness's API models import.
CLIENTS = ["openai>=2", "hypothesis-jsonschema>=0.23", "aiohttp", "requests", "tenacity"]

setup(
    name="mirjax",
    version="0.1.0",
    description="A fast, small and exact LLM inference engine for JAX.",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    # `kernels/` is a source root, not a package: transformers imports a PyPI package of that name.
    packages=find_packages(include=["mirjax", "mirjax.*"]) + find_packages("kernels"),
    package_dir={"mirjax": "mirjax", "mirjax_kernels": "kernels/mirjax_kernels"},
    package_data={"mirjax": ["py.typed"], "mirjax_kernels": ["py.typed", "native/*.h", "native/*.cc"]},
    install_requires=[
        f"jax{JAX}",
        "absl-py>=2.1",
        "einops>=0.8",
        "flax>=0.12.8",
        "huggingface_hub>=2.4",
        "jaxtyping>=0.3",
        "jinja2>=3.1",
        "llguidance>=1.9",
        "ml_collections>=1.0",
        "ml_dtypes>=0.5",
        "numpy>=2.0",
        "orbax-checkpoint>=0.12.13",
        "pillow>=10.1",
        "protobuf>=5",
        "psutil>=5.9",
        "referencing>=0.35",
        "rpds-py>=0.25",
        "safetensors>=0.8",
        "scipy>=1.13",
        "sentencepiece>=0.2",
        "tensorstore>=0.1.87",
        "tokenizers>=0.22",
        "tqdm>=4.66",
        "transformers>=5.27",
        "webencodings>=0.5",
    ],
    extras_require={
        "cuda12": [f"jax[cuda12]{JAX}"],
        "tpu": [f"jax[tpu]{JAX}"],
        "eval": HARNESS,
        "serve": SERVE,
        "test": ["torch>=2.6", "accelerate", "peft", "sentence-transformers", *HARNESS, *RUNNER, *SERVE, *CLIENTS],
        "runner": RUNNER,
        "clients": CLIENTS,
        "lint": ["ruff", "mypy", "import-linter", "types-psutil", "types-tqdm"],
        "plot": ["matplotlib>=3.8"],
        "peers": ["torch>=2.6", "sentence-transformers", "llama-cpp-python", "gguf"],
    },
    entry_points={"console_scripts": ["mirjax = mirjax.cli.main:main"]},
)
