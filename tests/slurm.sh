#!/usr/bin/env bash
# Runs the demo's data through Slurm both ways, each through a real preemption, on a one-node cluster that this script
# starts on loopback and stops again. It needs root, Debian's slurmctld, slurmd, slurm-client and munge, and `make demo`
# to have run once.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
export PATH=$root/target/release:$PATH
work=$(mktemp -d)
chmod 755 "$work"
cd "$work"
trap 'scancel --me 2>/dev/null; kill $(jobs -p) 2>/dev/null; wait; rm -rf "$work"' EXIT

export SLURM_CONF=$work/slurm.conf
cat > slurm.conf <<EOF
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket=$work/munge.socket
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=low Nodes=localhost Default=YES PriorityTier=1
PartitionName=high Nodes=localhost PriorityTier=2 PreemptMode=OFF
EOF
mungekey --create --keyfile=munge.key
munged --foreground --force --key-file="$work/munge.key" --socket="$work/munge.socket" --pid-file="$work/munge.pid" \
  --seed-file="$work/munge.seed" 2> munge.log &
until_true() {
  for _ in $(seq 600); do eval "$1" > /dev/null 2>&1 && return; sleep 0.5; done
  tail -n 20 ./*.log ./*/logs/*.log >&2
  echo "gave up waiting for: $1" >&2
  exit 1
}
until_true "[ -S munge.socket ]"
slurmctld -D 2> slurmctld.log &
slurmd -D -N localhost 2> slurmd.log &
until_true "sinfo --noheader | grep idle"

cat > sweep.toml <<EOF
model = "distilbert/distilgpt2"
[tasks.reviews]
train = "$root/demo/train.jsonl"
dev = "$root/demo/dev.jsonl"
test = "$root/demo/test.jsonl"
template = "{text} is this review negative or positive ?"
labels = ["negative", "positive"]
rows = { train = 1000, dev = 32, test = 32 }
[prefixes.standard]
epochs = 1
eval_every = 8
[attacks.textbugger]
EOF

preempt() {
  until_true "prefixlab logs --dir $1 | grep 'step 8:'"
  sbatch --wait --quiet --partition=high --cpus-per-task=2 --output=/dev/null --wrap true
  # A requeued job would otherwise wait two minutes.
  for id in $(squeue --noheader --format=%i); do scontrol update "JobId=$id" StartTime=now || true; done
}

check() {
  until_true "[ -z \"\$(squeue --noheader)\" ]"
  prefixlab query --dir "$1" "SELECT kind, attempt, state, worker FROM timings" | tee attempts.txt
  grep -Eq '^train +1 +interrupted' attempts.txt
  prefixlab logs --dir "$1" | grep 'attempt 2: resumed'
  prefixlab query --dir "$1" --format csv "SELECT attack, row, confidence, text FROM predictions" > "$1.csv"
  [ "$(wc -l < "$1.csv")" = 65 ]
}

echo "== run, inside one allocation"
prefixlab run sweep.toml --fetch-only
PREFIXLAB_NETWORK_FS=1 HF_HUB_OFFLINE=1 sbatch --quiet --requeue --cpus-per-task=2 --open-mode=append \
  --output=plain.log --signal=B:USR1@60 --wrap "exec prefixlab run sweep.toml --dir plain"
PREFIXLAB_NETWORK_FS=1 preempt plain
check plain

echo "== serve, with workers from the queue"
prefixlab serve --dir elastic 2> serve.log &
until_true "[ -e elastic/access.toml ]"
prefixlab submit sweep.toml --dir elastic
prefixlab slurm --dir elastic --max-workers 2 --poll 1 --until-done -- --cpus-per-task=2 &
pool=$!
preempt elastic
wait $pool
check elastic

cmp plain.csv elastic.csv
echo "both ways finished through a preemption, with the same predictions"
