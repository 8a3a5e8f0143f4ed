# Hosts of 8 V100 SXM2, from published dense rates: NVLink inside a host, and 12.8 Gb/s a GPU between hosts.
# It has no bf16: use precision=fp16. The shares are estimates. See docs/predictions.md.
_target_: colo.planner.Cluster
name: v100
tflops_fp32: 15.7
tflops_bf16: 125
memory_gb: 15
memory_gb_per_s: 900
op_overhead_us: 9
devices_per_host: 8
intra_host_gb_per_s: 150
intra_host_latency_us: 10
inter_host_gb_per_s: 1.6
inter_host_latency_us: 10
fabric_gb_per_s: 9000
efficiency: 0.7
attention_efficiency: 0.37
bandwidth_efficiency: 0.8
overlap: 0.75
