"""The event files that TensorBoard reads, and the Throughput tab that shows them."""

PLUGIN_NAME = "tfthroughput"
REPORT_TAG = "tfthroughput/report"
FORMAT_VERSION = 1
