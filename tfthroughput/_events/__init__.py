"""The event files that the monitor writes and TensorBoard reads."""

PLUGIN_NAME = "tfthroughput"
REPORT_TAG = "tfthroughput/report"
FORMAT_VERSION = 1
