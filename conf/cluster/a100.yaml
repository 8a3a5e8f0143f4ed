# Hosts of 8 A100 SXM 80 GB, from published dense rates: NVLink inside a host, and 200 Gb/s a GPU between hosts.
# The shares are fitted to published runs. See docs/predictions.md.
_target_: colo.planner.Cluster
name: a100
tflops_fp32: 19.5
tflops_bf16: 312
memory_gb: 79
memory_gb_per_s: 2039
op_overhead_us: 9
devices_per_host: 8
intra_host_gb_per_s: 300
intra_host_latency_us: 10
inter_host_gb_per_s: 25
inter_host_latency_us: 10
fabric_gb_per_s: 9000
efficiency: 0.72
attention_efficiency: 0.34
bandwidth_efficiency: 0.8
overlap: 0.75
