"""Steering glibc's allocator, whose defaults suit neither large clouds nor a process that runs all day."""

import ctypes

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # malloc.h


def reuse_frame_buffers() -> None:
    """Or else each large cloud's memory goes back to the kernel, and is faulted in again for the next cloud."""
    _LIBC.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it takes
    _LIBC.mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def release_free_pages() -> None:
    """Arrays of ever different sizes leave holes in the heap, which would otherwise stay resident."""
    _LIBC.malloc_trim(0)
