# Hosts of 8 L40S, from published dense rates: PCIe 4 inside a host, and 50 Gb/s a GPU between hosts.
# The shares are estimates. See docs/predictions.md.
_target_: colo.planner.Cluster
name: l40s
tflops_fp32: 91.6
tflops_bf16: 362
memory_gb: 44
memory_gb_per_s: 864
op_overhead_us: 9
devices_per_host: 8
intra_host_gb_per_s: 31
intra_host_latency_us: 10
inter_host_gb_per_s: 6.25
inter_host_latency_us: 10
fabric_gb_per_s: 9000
efficiency: 0.7
attention_efficiency: 0.37
bandwidth_efficiency: 0.8
overlap: 0.75
