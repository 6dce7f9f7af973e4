"""The device's and the tenants' metrics, on vLLM's own /metrics.

vLLM's statistics have no field for a platform's figures. So each engine's first rank keeps them in
memory-mapped files, in the format of Prometheus' multiprocess mode, and the server reads those
when it is scraped. Neither ever waits for the other. Each API server keeps its tenants' figures
in such files too.
"""
