"""What all kernels share: bit operations, Arrow's C data interface, a hash table and memory for results."""
