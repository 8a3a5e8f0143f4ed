# Hosts of 8 H100 SXM, from NVIDIA's published dense rates: NVLink inside a host, one 400 Gb/s link a GPU between hosts.
# Latencies, the overhead, efficiency and overlap are estimates. Edit any of them to match your cluster.
_target_: colo.planner.Cluster
name: h100
tflops_fp32: 67
tflops_bf16: 989
memory_gb: 79
memory_gb_per_s: 3350
op_overhead_us: 5
devices_per_host: 8
intra_host_gb_per_s: 450
intra_host_latency_us: 3
inter_host_gb_per_s: 50
inter_host_latency_us: 10
efficiency: 0.7
overlap: 0.7
