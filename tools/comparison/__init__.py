"""Lockstep beside PyTorch and DeepSpeed: the code behind tools/benchmark and tools/reference."""
