# Hosts of 8 H100 SXM, from published dense rates: NVLink inside a host, and 400 Gb/s a GPU between hosts.
# The shares are fitted to published runs. See docs/predictions.md.
_target_: colo.planner.Cluster
name: h100
tflops_fp32: 67
tflops_bf16: 989
memory_gb: 79
memory_gb_per_s: 3350
op_overhead_us: 9
devices_per_host: 8
intra_host_gb_per_s: 450
intra_host_latency_us: 10
inter_host_gb_per_s: 50
inter_host_latency_us: 10
fabric_gb_per_s: 9000
efficiency: 0.62
attention_efficiency: 0.23
bandwidth_efficiency: 0.8
overlap: 0.75
