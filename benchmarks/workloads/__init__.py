"""The field's standard jobs at full size. Run ``python -m benchmarks.workloads --help``."""
