"""NVIDIA cards for XLA's GPU compiler to compile for. Import this before JAX starts a backend."""

import os
from typing import Any

import jax
from jax.experimental import topologies

# Tuning a matrix product means running it, and cuDNN cannot plan its attention without a card.
_FLAGS = " --xla_gpu_autotune_level=0 --xla_gpu_experimental_disable_binary_libraries=true"
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + _FLAGS
jax.config.update("jax_platforms", "cpu")

NAME, MEMORY = "NVIDIA H100 80GB HBM3", 84_942_979_072
CORES, HERTZ, BYTES_PER_SECOND = 132, 1.98e9, 3_352_320_000_000
IN_A_NODE = 8


def h100s(count: int, capability: int = 9, memory: int = MEMORY) -> list[Any]:
    """The figures are from XLA's description of an H100, but for those that are given."""
    features = "feature_extension: ACCELERATED_FEATURES" if capability >= 9 else ""
    description = f"""
      gpu_device_info {{
        name: "{NAME}" cuda_compute_capability {{ major: {capability} {features} }}
        core_count: {CORES} fpus_per_core: 128 clock_rate_ghz: {HERTZ / 1e9}
        device_memory_size: {memory} memory_bandwidth: {BYTES_PER_SECOND} l2_cache_size: 52428800
        threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
        shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
        shared_memory_per_core: 233472
        registers_per_core_limit: 65536 registers_per_block_limit: 65536
        block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
        thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
        driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
        dnn_version: "9.29.0"
      }}
      platform_name: "CUDA" device_description_str: "{NAME}"
      dnn_version_info {{ major: 9 minor: 29 }}
    """
    topology = f"{-(-count // IN_A_NODE)}x1x{min(count, IN_A_NODE)}"
    found = topologies.get_topology_desc(
        platform="cuda", target_config=description, topology=topology
    )
    return list(found.devices)[:count]
