"""A run's metrics, as JSON Lines and for TensorBoard, and its throughput and MFU."""
