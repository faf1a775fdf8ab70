#!/usr/bin/env bash
# Under a real Slurm, whose daemons this script starts in namespaces of its own: a controller and three nodes.
# shellcheck disable=SC2016 # the tasks expand their own variables
# shellcheck source=tests/launch/common.sh
source "$(dirname "$0")/common.sh"
need munged mungekey slurmctld slurmd srun sbatch salloc sinfo scancel
example=$(realpath "$(dirname "$0")/../../docs/examples/training.sbatch")
isolate
enter_scratch
chmod 755 .
make_hosts 3

mkdir -p state spool/n0{1,2,3}
export SLURM_CONF=$scratch/slurm.conf
cat >slurm.conf <<END
ClusterName=test
SlurmctldHost=host(10.0.0.9)
SlurmUser=root
AuthInfo=socket=$scratch/munge.socket
StateSaveLocation=$scratch/state
SlurmdSpoolDir=$scratch/spool/%n
SlurmctldPidFile=$scratch/slurmctld.pid
SlurmdPidFile=$scratch/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
MessageTimeout=60
MpiDefault=none
MailProg=/bin/true
NodeName=n[01-03] NodeAddr=10.0.0.[1-3] CPUs=8
PartitionName=all Nodes=ALL Default=YES
END
# Later versions would otherwise make control groups of their own.
[[ $(slurmd -V) =~ \ (1[0-9]|2[0-3])\. ]] || echo CgroupPlugin=disabled >cgroup.conf

mungekey --create --keyfile munge.key
munged --foreground --force --key-file munge.key --socket "$scratch/munge.socket" --pid-file munged.pid \
  --seed-file munge.seed >munged.log 2>&1 &
eventually test -S munge.socket
slurmctld -D >slurmctld.log 2>&1 &
for host in 1 2 3; do on $host slurmd -D >"slurmd$host.log" 2>&1 & done
all_idle() { [[ $(sinfo -h -o %t) == idle ]]; }
eventually all_idle

echo 'the tasks of a step find each other, on loopback when there is one node and no secret'
run 0 srun -N 1 -n 3 "$peer" && expect_peers out 3 && expect out 'worker=127\.0\.0\.1:' 3

echo 'on several nodes they need a secret, and may be dealt in blocks or in turns'
run 1 srun -N 2 -n 2 "$peer" && expect err 'peer: .*secret' 2
across=(env COTERIE_SECRET=sesame COTERIE_TRANSPORT=tcp srun)
run 0 "${across[@]}" -N 3 -n 4 "$peer"
expect_peers out 4 && expect out 'worker=(n0[123]:[0-9]+,){3}n03:[0-9]+$' 4
run 0 "${across[@]}" -N 2 -n 4 --distribution cyclic "$peer" && expect_peers out 4

echo 'a batch script learns the cluster of its workers, which no other step or job disturbs'
cat >workers.sbatch <<'END'
#!/bin/bash -e
srun --overlap "$coterie" worker >out.workers &
"$coterie" cluster >cluster.json
until [[ $(grep -c ' of worker=' out.workers) == 4 ]]; do sleep 0.05; done
"$coterie" run --cluster cluster.json --on /task:3 Fill --attr shape=2 --attr value=1 -o filled.npy
srun --overlap -n 2 "$peer" >out.step
if command -v mpirun >/dev/null && [[ $(mpirun --version) == *'Open MPI'* ]]; then
  TMPDIR=$PWD mpirun --allow-run-as-root --oversubscribe --bind-to none -n 3 "$peer" >out.mpirun
fi
echo done
wait
END
job=$(sbatch --parsable -w n01 -N 1 -n 4 -o out.batch workers.sbatch)
eventually has out.batch '^done$'
expect_peers out.step 2
[[ ! -e out.mpirun ]] || expect_peers out.mpirun 3
run 0 srun -w n01 -N 1 -n 4 "$peer" && expect_peers out 4
scancel "$job"

echo 'that recipe works for the usual flags of sbatch'
cat >recipe.sbatch <<'END'
#!/bin/bash -e
export COTERIE_SECRET=sesame
srun "$coterie" worker >out.workers &
"$coterie" cluster >cluster.json
for ((task = 0; task < $1; ++task)); do
  "$coterie" run --cluster cluster.json --on "/task:$task" Fill --attr shape=2 --attr value=1 -o filled.npy
done
echo "done with $(grep -o '"n0[123]:' cluster.json | wc -l)"
END
while read -r tasks flags; do
  rm -f out.recipe
  # shellcheck disable=SC2086 # several flags
  sbatch -o out.recipe $flags recipe.sbatch "$tasks" >/dev/null
  eventually has out.recipe '^done|^coterie'
  expect out.recipe "^done with $tasks\$"
done <<'END'
3 -N 3
2 -N 2 -n 2
4 -N 2 --ntasks-per-node 2
5 -N 3 -n 5
5 -N 2 -n 5 --distribution cyclic
END

if command -v mpiexec.hydra >/dev/null; then
  echo "MPICH's ranks inside a job do not take the place of their node's proxy"
  run 0 salloc -N 1 -n 3 mpiexec.hydra -n 3 "$peer" && expect_peers out 3
fi

echo 'the example script'
sbatch -o out.example "$example" "$peer" >/dev/null
eventually has out.example ' sum ' 3
expect_peers out.example 3
eventually all_idle
