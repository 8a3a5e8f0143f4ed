#!/usr/bin/env bash
# A drill for losing a host, on one Linux machine. Two torchrun agents, each in its own network namespace, train one
# job. One is killed with its rank and started again. Exits 0 if the losses equal those of an unbroken run.
# Needs root and iproute2. Arguments go to colo:  sudo env PATH="$PATH" examples/two_hosts.sh parallel=zero
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
hosts=("colo-$$-0" "colo-$$-1")
job=(mesh=2x1 device=cpu logger=none train.steps=120 train.log_every=1 checkpoint.every=20 model.dropout=0.1 "$@")

power_off() { ip netns pids "$1" | xargs -r kill -KILL; }
clean_up() { for host in "${hosts[@]}"; do power_off "$host" && ip netns delete "$host"; done; }
trap 'clean_up || true' EXIT

for n in 0 1; do ip netns add "${hosts[n]}"; done
ip link add eth0 netns "${hosts[0]}" type veth peer name eth0 netns "${hosts[1]}"
for n in 0 1; do
    ip -n "${hosts[n]}" address add "192.0.2.$((n + 1))/24" dev eth0
    ip -n "${hosts[n]}" link set eth0 up
    ip -n "${hosts[n]}" link set lo up
done

# Otherwise an agent that joins late waits for an address that the survivor announces only once.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

agent() { # host number, run name
    ip netns exec "${hosts[$1]}" env GLOO_SOCKET_IFNAME=eth0 OMP_NUM_THREADS=1 timeout 900 torchrun \
        --nnodes=2 --nproc-per-node=1 --max-restarts=3 --local-addr="192.0.2.$(($1 + 1))" \
        --rdzv-backend=c10d --rdzv-endpoint=192.0.2.1:29400 --rdzv-id="$2" \
        --rdzv-conf="is_host=$(($1 == 0)),keep_alive_interval=2" \
        train.py "${job[@]}" hydra.run.dir="$work/$2" >>"$work/$2-host$1.log" 2>&1
}
steps_logged() { if [ -e "$work/$1/metrics.jsonl" ]; then wc -l <"$work/$1/metrics.jsonl"; else echo 0; fi; }

echo "Logs are in $work. Training without a break."
agent 0 unbroken & first=$!
agent 1 unbroken
wait $first

echo "Training again."
agent 0 broken & first=$!
agent 1 broken 2>/dev/null &
until [ -d "$work/broken/checkpoints/step-000020" ] && (($(steps_logged broken) >= 30)); do
    kill -0 $first
    sleep 0.05
done
power_off "${hosts[1]}"
echo "Killed host 1 at step $(steps_logged broken). Starting it again."
agent 1 broken
wait $first
grep -h "Resuming from" "$work"/broken-host*.log

python - "$work" <<'PYTHON'
import json, sys
unbroken, broken = (
    [(row["step"], row["loss"]) for row in map(json.loads, open(f"{sys.argv[1]}/{name}/metrics.jsonl"))]
    for name in ("unbroken", "broken")
)
if broken != unbroken:
    sys.exit("The losses differ.")
print(f"All {len(broken)} losses equal the unbroken run's, bit for bit.")
PYTHON
