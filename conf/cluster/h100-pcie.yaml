# Hosts of 8 H100 PCIe, from published dense rates: PCIe 5 inside a host, and 200 Gb/s a GPU between hosts.
# The shares are estimates. See docs/predictions.md.
_target_: colo.planner.Cluster
name: h100-pcie
tflops_fp32: 51
tflops_bf16: 756
memory_gb: 79
memory_gb_per_s: 2000
op_overhead_us: 9
devices_per_host: 8
intra_host_gb_per_s: 63
intra_host_latency_us: 10
inter_host_gb_per_s: 25
inter_host_latency_us: 10
fabric_gb_per_s: 9000
efficiency: 0.6
attention_efficiency: 0.25
bandwidth_efficiency: 0.8
overlap: 0.75
