"""The process: devices, logging and private operators."""
