"""The event files that TensorBoard reads, and the Throughput tab that shows them."""
