"""Casts, bit fields, block encodings and sums, on arrays that are already in memory.

Each function runs a native kernel if the C extension is built, and its NumPy form if not.
The two give the same bits.
"""
