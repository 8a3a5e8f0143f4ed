# Hosts of 8 A100 SXM 80 GB, from NVIDIA's published dense rates: NVLink inside a host, one 200 Gb/s link a GPU between hosts.
# Latencies, the overhead, efficiency and overlap are estimates. Edit any of them to match your cluster.
_target_: colo.planner.Cluster
name: a100
tflops_fp32: 19.5
tflops_bf16: 312
memory_gb: 79
memory_gb_per_s: 2039
op_overhead_us: 5
devices_per_host: 8
intra_host_gb_per_s: 300
intra_host_latency_us: 3
inter_host_gb_per_s: 25
inter_host_latency_us: 10
efficiency: 0.75
overlap: 0.7
