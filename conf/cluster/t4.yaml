# Hosts of 8 T4, from published dense rates: PCIe 3 inside a host, and 10 Gb/s a GPU between hosts.
# It has no bf16: use precision=fp16. The link's rate is an estimate. The shares are estimates. See docs/predictions.md.
_target_: colo.planner.Cluster
name: t4
tflops_fp32: 8.1
tflops_bf16: 65
memory_gb: 15
memory_gb_per_s: 320
op_overhead_us: 9
devices_per_host: 8
intra_host_gb_per_s: 12
intra_host_latency_us: 10
inter_host_gb_per_s: 1.25
inter_host_latency_us: 10
fabric_gb_per_s: 9000
efficiency: 0.7
attention_efficiency: 0.37
bandwidth_efficiency: 0.8
overlap: 0.75
