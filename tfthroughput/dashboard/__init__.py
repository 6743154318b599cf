"""The Throughput tab of TensorBoard."""
