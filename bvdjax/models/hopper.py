"""Convolution, ReLU and average pool as Mosaic GPU kernels, which never store activations.

For Hopper. With P one image's patches, W the weights and M the 0/1 mask of `P W^T > 0`:

    S = M^T P           [unit, 144], a by-product of the forward kernel
    sums = <S, W>       row by row, because ReLU is homogeneous
    dW = sum g S        over images, in plain XLA
    dP = (M * g) W      the backward kernel, which recomputes M

The kernels take `patches[trial, image, position, 144]` and `weights[trial, unit, 144]` in 16 bits.
Each block of threads has two warpgroups that compute and a third that copies. `fused.py` makes a
JAX function of them.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

IMAGES, POSITIONS, UNITS = 16, 16, 128  # the kernels take multiples of these
FEWEST_POSITIONS = 64  # the backward kernel copies this many at a time
MOST_UNITS = 8192  # the backward kernel holds two images' gradients in shared memory

# An array in a GPU's memory, a view of one, or a barrier. Pallas has no one type for these.
type Ref = Any

f32 = jnp.float32
WGMMA = plgpu.Layout.WGMMA
PARAMS = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)


def _smem(shape: tuple[int, ...], dtype: DTypeLike) -> pl.MemoryRef:
    transforms = plgpu.TilingTransform((8, 16)), plgpu.SwizzleTransform(32)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def _product(a: jax.Array, b: Ref) -> jax.Array:
    def run(acc: Ref) -> jax.Array:
        plgpu.wgmma(acc, a, b)
        return acc[...]

    return pl.run_scoped(run, plgpu.ACC((a.shape[0], b.shape[1]), f32))


def _produce(
    steps: int, stages: int, source: Callable[[jax.Array], Ref], ring: Ref, full: Ref, free: Ref
) -> None:
    """The copying warpgroup: keep `ring` filled with source(0), source(1), ..."""
    plgpu.set_max_registers(40, action="decrease")

    @pl.loop(0, steps)
    def _(i: jax.Array) -> None:
        slot = lax.rem(i, stages)
        pl.when(i >= stages)(lambda: plgpu.barrier_wait(free.at[slot]))
        plgpu.copy_gmem_to_smem(source(i), ring.at[slot], full.at[slot])

    for i in range(max(steps - stages, 0), steps):
        plgpu.barrier_wait(free.at[i % stages])


def forward(patches: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The sums over positions `[trial, image, unit]`, and S. Each warpgroup takes 64 units."""
    images, stages = IMAGES, 4
    trials, batch, positions, d = patches.shape
    tile = max(n for n in range(16, 129, 16) if positions % n == 0)
    units, dtype, tiles = weights.shape[1], patches.dtype, positions // tile

    def kernel(*refs: Ref) -> None:
        p_ref, w_ref, h_ref, s_ref, ring, own, full, free, loaded = refs
        t, wg = lax.axis_index("trial"), lax.axis_index("wg")
        first = t * batch + lax.axis_index("images") * images

        @pl.when(wg == 2)
        def _() -> None:
            def source(i: jax.Array) -> Ref:
                return p_ref.at[first + lax.div(i, tiles), pl.ds(lax.rem(i, tiles) * tile, tile)]

            _produce(images * tiles, stages, source, ring, full, free)

        @pl.when(wg < 2)
        def _() -> None:
            plgpu.set_max_registers(232, action="increase")
            mine, buffer = pl.ds(lax.axis_index("units") * UNITS + wg * 64, 64), own.at[wg]
            plgpu.copy_gmem_to_smem(w_ref.at[t, mine], buffer, loaded.at[wg])
            plgpu.barrier_wait(loaded.at[wg])
            w = plgpu.load(buffer, layout=WGMMA)

            @pl.loop(0, images)
            def _(image: jax.Array) -> None:
                def accumulate(s_acc: Ref) -> jax.Array:
                    @pl.loop(0, tiles)
                    def _(j: jax.Array) -> None:
                        slot = lax.rem(image * tiles + j, stages)
                        plgpu.barrier_wait(full.at[slot])
                        z = _product(w, ring.at[slot].transpose((1, 0)))
                        plgpu.wgmma(s_acc, (z > 0).astype(f32).astype(dtype), ring.at[slot])
                        plgpu.wgmma_wait(0)
                        plgpu.barrier_arrive(free.at[slot])

                    return s_acc[...]

                s = pl.run_scoped(accumulate, plgpu.ACC((64, d), f32))
                h_ref[first + image, mine] = (s * w.astype(f32)).sum(axis=1)
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                buffer[...] = s.astype(dtype)
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(buffer, s_ref.at[first + image, mine])

            plgpu.wait_smem_to_gmem(0)

    n = trials * batch
    h, s = plgpu.kernel(
        kernel,
        out_type=(
            jax.ShapeDtypeStruct((n, units), f32),
            jax.ShapeDtypeStruct((n, units, d), dtype),
        ),
        scratch_types=(
            _smem((stages, tile, d), dtype),
            _smem((2, 64, d), dtype),
            plgpu.Barrier(num_barriers=stages),
            plgpu.Barrier(num_arrivals=2, num_barriers=stages),
            plgpu.Barrier(num_barriers=2),
        ),
        grid=(trials, batch // images, units // UNITS),
        grid_names=("trial", "images", "units"),
        num_threads=3,
        thread_name="wg",
        compiler_params=PARAMS,
    )(patches.reshape(n, positions, d), weights)
    return h.reshape(trials, batch, units), s.reshape(trials, batch, units, d)


def backward(patches: jax.Array, weights: jax.Array, g: jax.Array) -> jax.Array:
    """The gradient of sum(g * sums) with respect to patches. Each warpgroup takes one image."""
    tile, stages = UNITS, 3
    trials, batch, positions, d = patches.shape
    units, dtype = weights.shape[1], patches.dtype
    blocks, rows = units // tile, pl.cdiv(positions, 64)

    def kernel(*refs: Ref) -> None:
        p_ref, w_ref, g_ref, dp_ref, ring, p_smem, dp_smem, g_smem = refs[:8]
        full, free, loaded, g_loaded = refs[8:]
        t, wg = lax.axis_index("trial"), lax.axis_index("wg")

        @pl.when(wg == 2)
        def _() -> None:
            def source(i: jax.Array) -> Ref:
                return w_ref.at[t, pl.ds(lax.rem(i, blocks) * tile, tile)]

            _produce(rows * blocks, stages, source, ring, full, free)

        @pl.when(wg < 2)
        def _() -> None:
            plgpu.set_max_registers(232, action="increase")
            image = t * batch + lax.axis_index("pair") * 2 + wg

            def fetch(row: int | jax.Array) -> None:
                """Positions past the image's end read as zero, and are not written back."""
                plgpu.copy_gmem_to_smem(
                    p_ref.at[image, pl.ds(row * 64, 64)], p_smem.at[wg], loaded.at[wg]
                )

            plgpu.copy_gmem_to_smem(g_ref.at[image], g_smem.at[wg], g_loaded.at[wg])
            fetch(0)
            plgpu.barrier_wait(g_loaded.at[wg])

            @pl.loop(0, rows)
            def _(row: jax.Array) -> None:
                plgpu.barrier_wait(loaded.at[wg])
                p = plgpu.load(p_smem.at[wg], layout=WGMMA)
                plgpu.commit_smem()
                pl.when(row + 1 < rows)(lambda: fetch(row + 1))

                def accumulate(dp_acc: Ref) -> jax.Array:
                    @pl.loop(0, blocks)
                    def _(j: jax.Array) -> None:
                        slot = lax.rem(row * blocks + j, stages)
                        plgpu.barrier_wait(full.at[slot])
                        z = _product(p, ring.at[slot].transpose((1, 0)))
                        scale = plgpu.load(g_smem.at[wg, j], layout=WGMMA.reduce(0))
                        dz = (z > 0).astype(f32).astype(dtype) * lax.broadcast_in_dim(
                            scale, z.shape, [1]
                        )
                        plgpu.wgmma(dp_acc, dz, ring.at[slot])
                        plgpu.wgmma_wait(0)
                        plgpu.barrier_arrive(free.at[slot])

                    return dp_acc[...]

                dp = pl.run_scoped(accumulate, plgpu.ACC((64, d), f32))
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                dp_smem[wg] = dp.astype(dtype)
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(dp_smem.at[wg], dp_ref.at[image, pl.ds(row * 64, 64)])

            plgpu.wait_smem_to_gmem(0)

    n = trials * batch
    gradient = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((n, positions, d), dtype),
        scratch_types=(
            _smem((stages, tile, d), dtype),
            _smem((2, 64, d), dtype),
            _smem((2, 64, d), dtype),
            plgpu.SMEM((2, blocks, tile), dtype),
            plgpu.Barrier(num_barriers=stages),
            plgpu.Barrier(num_arrivals=2, num_barriers=stages),
            plgpu.Barrier(num_barriers=2),
            plgpu.Barrier(num_barriers=2),
        ),
        grid=(trials, batch // 2),
        grid_names=("trial", "pair"),
        num_threads=3,
        thread_name="wg",
        compiler_params=PARAMS,
    )(patches.reshape(n, positions, d), weights, g.astype(dtype).reshape(n, blocks, tile))
    return gradient.reshape(patches.shape)
