"""Keeping an adapter's update whole through quantization, and measuring how much arrived."""
