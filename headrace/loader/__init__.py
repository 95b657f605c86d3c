"""From batches of NumPy arrays to tensors on a device. The only part of the library that imports Torch."""
