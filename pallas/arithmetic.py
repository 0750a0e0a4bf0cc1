"""The forms in which kernels are given their arithmetic."""
