"""What befalls a file."""

import os


def cut(file):
    os.truncate(file, file.stat().st_size // 2)


def flip(file, at=None):
    """One bit, by default in the middle."""
    data, status = bytearray(file.read_bytes()), file.stat()
    data[len(data) // 2 if at is None else at] ^= 1
    file.write_bytes(data)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns + 10**9))  # However coarse the clock is.


def flip_header(file):
    flip(file, 10)


def rot(file):
    """As a failing disk flips a bit, with no trace in the file's size or time."""
    status = file.stat()
    flip(file)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def lose(file):
    file.unlink()
