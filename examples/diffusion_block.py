"""A diffusion transformer's block with NVFP4 weights: adaptive norms, QK-norm, 2-D RoPE and gated residuals."""

import argparse
from collections.abc import Sequence
from typing import Any

import numpy as np

import cuquant

Array = Any  # NumPy's, CuPy's or torch's: a result is of its input's kind


def random_weights(width: int, head_dim: int, rng: np.random.Generator) -> dict[str, Array]:
    """For a real model, `cuquant.load` gives such a mapping."""
    shapes = {"modulation": (6, 1), "qkv": (3, 1), "out": (1, 1), "up": (4, 1), "down": (1, 4)}  # in widths
    weights = {
        name: rng.standard_normal((n * width, k * width)) / (k * width) ** 0.5 for name, (n, k) in shapes.items()
    }
    weights |= {name: rng.uniform(0.5, 1.5, head_dim) for name in ("q_norm", "k_norm")}
    return {name: w.astype(np.float32) for name, w in weights.items()}


def quantized(weights: dict[str, Array], format: str = "nvfp4") -> dict[str, Any]:
    return {name: cuquant.quantize(w, format) if w.ndim == 2 else w for name, w in weights.items()}


def grid_table(rows: int, columns: int, head_dim: int) -> Array:
    """Half of each head's pairs turn with a patch's row, and half with its column."""
    places = np.indices((rows, columns)).reshape(2, -1)
    return cuquant.rope_table(cuquant.concatenate([cuquant.rope_angles(p, dim=head_dim // 2) for p in places], axis=1))


def block(x: Array, condition: Array, table: Array, w: dict[str, Any]) -> Array:
    """`x` is `(batch, patches, width)`, and `condition`, the timestep's embedding, `(batch, width)`."""
    batch, patches, width = x.shape
    controls = cuquant.linear(cuquant.silu(condition), w["modulation"]).reshape(batch, 6, 1, width)
    shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = (controls[:, index] for index in range(6))

    qkv = cuquant.linear(cuquant.rms_modulate(x, scale, shift), w["qkv"])
    q, k, v = (qkv.reshape(batch, patches, 3, -1, len(w["q_norm"]))[:, :, index] for index in range(3))
    cuquant.qk_norm_rope(q, k, table, q_weight=w["q_norm"], k_weight=w["k_norm"], interleaved=True, out=(q, k))
    x = cuquant.gate_add(x, cuquant.linear(cuquant.attention(q, k, v).reshape(x.shape), w["out"]), gate)

    hidden = cuquant.linear(cuquant.rms_modulate(x, mlp_scale, mlp_shift), w["up"], activation="gelu_tanh")
    return cuquant.gate_add(x, cuquant.linear(hidden, w["down"]), mlp_gate)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    device = parser.parse_args(argv).device

    rng, side, width, head_dim = np.random.default_rng(0), 16, 256, 64
    dense = random_weights(width, head_dim, rng)
    x, condition = (rng.standard_normal(shape, np.float32) for shape in ((2, side * side, width), (2, width)))
    table, weights = grid_table(side, side, head_dim), quantized(dense)
    exact = block(x, condition, table, dense)

    if device == "cuda":
        import cupy

        moved = {name: w.to(device) if len(w.shape) == 2 else cupy.asarray(w) for name, w in weights.items()}
        x, condition = (cuquant.cast(cupy.asarray(array), dtype="bfloat16") for array in (x, condition))
        y = cuquant.cast(block(x, condition, cupy.asarray(table), moved), dtype="float32").get()
    else:
        y = block(x, condition, table, weights)

    before, after = (sum(w.nbytes for w in group.values()) / 1e6 for group in (dense, weights))
    change = np.linalg.norm(y - exact) / np.linalg.norm(exact)
    print(f"{before:.2f} MB in float32, {after:.2f} MB in NVFP4; the output differs by {change:.1%}")


if __name__ == "__main__":
    main()
