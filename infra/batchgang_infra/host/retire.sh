#!/bin/bash
# Lets a node that has found its hardware bad take its own host out of the fleet, by leaving a file
# in a folder that the host watches. Only the file's name is read, and the deed is the fleet's.
set -euo pipefail

: "${folder:=}" "${deed:=}"
root=${BATCHGANG_HOST_ROOT:-}

# Removing the file tells the node that it may exit.
retire() {
  local containers
  containers=$(timeout 10 docker ps --quiet --filter label=com.amazonaws.ecs.task-arn)
  # ECS places nothing on a host whose agent is away. But it would not hear an exit code either.
  if [ -e "$1/now" ]; then systemctl stop ecs; fi
  rm -rf "$1/now" "$1/after-exit"
  echo "batchgang: a node found this host's hardware bad: $2" >>"$root/dev/console"
  # shellcheck disable=SC2086
  timeout 180 docker wait $containers
  sleep 15 # for the last log lines, and for the agent to report
  systemctl "$2"
}

units=$root/etc/systemd/system
mkdir -p "$units/ecs.service.d" "$root/usr/local/sbin"
cat >"$root/usr/local/sbin/batchgang-retire" <<END
root=$root
$(declare -f retire)
retire $root$folder $deed
END
cat >"$units/batchgang-retire.service" <<END
[Service]
ExecStart=/bin/bash $root/usr/local/sbin/batchgang-retire
END
cat >"$units/batchgang-retire.path" <<END
[Path]
PathExists=$root$folder/now
PathExists=$root$folder/after-exit
END
# Whenever the agent starts, so after a reboot too.
cat >"$units/ecs.service.d/batchgang-retire.conf" <<END
[Service]
ExecStartPre=-install -d -m 1777 $root$folder
ExecStartPre=-systemctl --no-block start batchgang-retire.path
END
systemctl daemon-reload
