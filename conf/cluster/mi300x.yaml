# Hosts of 8 MI300X, from published dense rates: Infinity Fabric inside a host, and 400 Gb/s a GPU between hosts.
# The shares are estimates. See docs/predictions.md.
_target_: colo.planner.Cluster
name: mi300x
tflops_fp32: 163.4
tflops_bf16: 1300
memory_gb: 191
memory_gb_per_s: 5300
op_overhead_us: 9
devices_per_host: 8
intra_host_gb_per_s: 448
intra_host_latency_us: 10
inter_host_gb_per_s: 50
inter_host_latency_us: 10
fabric_gb_per_s: 9000
efficiency: 0.47
attention_efficiency: 0.2
bandwidth_efficiency: 0.8
overlap: 0.75
