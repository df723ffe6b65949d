#!/bin/bash
# Runs the host's scripts. The host writes /share/.guest/N.sh and sends "N" down the serial port;
# the answer is "N STATUS". Output goes to files, so a script may leave processes running.
export HOME=/root PATH=/run/guest-bin:/usr/sbin:/usr/bin:/busybox
unset INVOCATION_ID JOURNAL_STREAM

until port=$(compgen -G "/dev/vport*p1"); do sleep 0.1; done
exec 3<> "$port"
echo "0 0" >&3

cd /
while read -r -u 3 id; do
  (
    job=/share/.guest/$id
    setsid bash -e "$job.sh" > "$job.out" 2> "$job.err" < /dev/null 3>&-
    echo "$id $?" >&3
  ) &
done
