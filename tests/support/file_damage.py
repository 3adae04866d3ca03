"""Ways to damage a file."""

import os


def truncate(file):
    os.truncate(file, file.stat().st_size // 2)


def flip_bit(file, at=None):
    """Flips one bit, by default in the middle, and advances the file's time."""
    data, status = bytearray(file.read_bytes()), file.stat()
    data[len(data) // 2 if at is None else at] ^= 1
    file.write_bytes(data)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns + 10**9))  # However coarse the clock is.


def flip_header_bit(file):
    flip_bit(file, 10)


def flip_bit_silently(file):
    """Flips a bit as a failing disk does, with no change in the file's size or time."""
    status = file.stat()
    flip_bit(file)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def delete(file):
    file.unlink()
