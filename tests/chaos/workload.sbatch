#!/bin/bash
# Keeps its own journal of what it printed and how it ended, outside slurm-ci's folders.
index=${SLURM_ARRAY_TASK_ID:-0}
unit=$SLURM_CI_JOB.$index.${SLURM_JOB_ID:-$$}.${SLURM_RESTART_COUNT:-0}
journal=$JOURNAL/$unit
count=0

say() {
    count=$((count + 1))
    echo "line $unit $count token=$TOKEN end"
    echo "$count" >> "$journal.lines"
}

# The worst case for a false pass: a job that is killed, and exits 0.
trap 'exit 0' TERM
: > "$journal.started"
for place in . "$SLURM_CI_SCRATCH" "$SLURM_CI_OUTPUT"; do
    ln -s "$PRECIOUS" "$place/link-$unit"
done
for _ in {1..100}; do say; done
while [ "$HELD" = yes ] && [ ! -e "$JOURNAL/go" ]; do
    say
    : > "$journal.midway"
    sleep 0.2
done
head -c "$BYTES" /dev/urandom | tee "$journal.bin" > "$SLURM_CI_OUTPUT/$index.bin"
# The secret in other spellings.
echo "${TOKEN:0:7}"$'\e[1m'"${TOKEN:7}" "$(printf 'ci:%s' "$TOKEN" | base64)"
echo "<a>${TOKEN//'&'/'&amp;'}</a>" > "$SLURM_CI_OUTPUT/$index.xml"
echo "$TOKEN" | gzip > "$SLURM_CI_OUTPUT/$index.gz"
{ git rev-parse HEAD; ls -A; } > "$journal.tree" 2>&1

# Of an array, only the last task goes wrong.
[ "$index" = "${SLURM_ARRAY_TASK_MAX:-0}" ] || ENDING=pass
while [ "$ENDING" = step ] && [ ! -e "$journal.stepped" ]; do
    srun --ntasks=1 sh -c ': > "$0"; exit 7' "$journal.stepped"
done
# As people write it: nothing here looks at how Python ended.
python3 train.py "$ENDING" python
echo END
python3 train.py "$ENDING" tee 2>&1 | tee "train-$index.txt"
python3 train.py "$ENDING" background &
wait
for _ in {1..100}; do say; done
echo "$ENDING" > "$journal.ended"
case $ENDING in
    exit) exit 3 ;;
    signal) kill -KILL $$ ;;
esac
exit 0
