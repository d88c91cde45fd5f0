"""Space-filling curves: a code for each cell of a grid, such that cells with near codes are near."""

import torch
from torch import Tensor

# Each step moves the upper half of every group of bits away, until two zeros stand between any two.
_SPREADING = ((16, 0x0000FF0000FF), (8, 0x00F00F00F00F), (4, 0x0C30C30C30C3), (2, 0x249249249249))


def z_order(cells: Tensor) -> Tensor:
    """Return the Morton code of cells [..., 3] of 16 bits each. Bit i of x, y, z goes to bit 3i + 2, 3i + 1, 3i."""
    for shift, mask in _SPREADING:
        cells = (cells | cells << shift) & mask
    return cells[..., 0] << 2 | cells[..., 1] << 1 | cells[..., 2]


def hilbert(cells: Tensor) -> Tensor:
    """Return the Hilbert code of cells [..., 3]. Cells with consecutive codes share a face.

    This is Skilling's transform ("Programming the Hilbert curve", 2004).
    """
    # A leading zero bit rotates the axes. Three change nothing, so a code does not depend on the largest cell here.
    bits = -(-int(cells.max()).bit_length() // 3) * 3
    axes = list(cells.int().movedim(-1, 0).contiguous())
    for bit in range(bits - 1, 0, -1):
        lower = (1 << bit) - 1
        for axis in range(3):
            inverted = (axes[axis] >> bit & 1) * lower
            swapped = (axes[0] ^ axes[axis]) & (lower ^ inverted)
            axes[axis] = axes[axis] ^ swapped
            axes[0] = axes[0] ^ swapped ^ inverted
    code = z_order(torch.stack(axes, dim=-1).long())
    for shift in (1, 2, 4, 8, 16, 32):  # from a Gray code to its number
        code = code ^ code >> shift
    return code


def serialised(cells: Tensor) -> Tensor:
    """Return the codes [4, V] of the Z-order and Hilbert curves, each also with x and y swapped."""
    both = torch.stack([cells, cells.flip(1).roll(-1, dims=1)])
    return torch.cat([z_order(both), hilbert(both)])
