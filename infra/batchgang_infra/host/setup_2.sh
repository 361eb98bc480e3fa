#!/bin/bash
# What `host_setup = 2` puts before setup.sh. That file must not change, or the next deploy would
# replace the compute environment of every Capacity Block.
set -Eeuo pipefail

: "${region:=}" "${description:=}" "${keeps_warm:=}"
root=${BATCHGANG_HOST_ROOT:-}

# Such a host never joins, so its console is all that can be read of it.
tell_console() {
  { tail -n 10 "$root/var/log/cloud-init-output.log" || true; echo "$1"; } |
    sed 's/^/batchgang: /' >>"$root/dev/console"
}
trap 'tell_console "host setup failed with $? at: $BASH_COMMAND"' ERR

# At boot, another program may hold RPM's lock.
dnf() {
  local pause
  for pause in 5 10 20 40 60; do
    command dnf "$@" && return
    sleep $pause
  done
  command dnf "$@"
}

# Batch would pull a child's image only once the main node runs. The image's name is read from
# SSM, so that a new image needs no new hosts.
pull_image() {
  local image registry
  command -v aws >/dev/null || dnf install -y awscli-2
  image=$(aws ssm get-parameter --region "$1" --name "$2" --query Parameter.Value --output text |
    sed -E 's/.*"image": ?"([^"]+)".*/\1/')
  registry=${image%%/*}
  if [[ $registry =~ ^[0-9]+\.dkr\.ecr\.([a-z0-9-]+)\. ]]; then
    aws ecr get-login-password --region "${BASH_REMATCH[1]}" |
      docker login --username AWS --password-stdin "$registry"
  fi
  docker pull --quiet "$image"
}

# The agent's unit starts after Docker and all user data, and again after a reboot.
mkdir -p "$root"/{etc/systemd/system/ecs.service.d,usr/local/sbin}
cat >"$root/usr/local/sbin/batchgang-pull" <<END
set -euo pipefail
export DOCKER_CONFIG=$root/run/batchgang-pull
$(declare -f dnf pull_image)
pull_image $region $description
END
{
  echo "[Service]"
  echo "ExecStartPre=-systemd-run --no-block --collect --unit=batchgang-pull" \
    "--property=RuntimeMaxSec=1800 bash $root/usr/local/sbin/batchgang-pull"
  # Batch's own user data turns the clean-up on, and the last line wins.
  if [ -n "$keeps_warm" ]; then
    echo "ExecStartPre=-sed -i '\$\$aECS_DISABLE_IMAGE_CLEANUP=true' $root/etc/ecs/ecs.config"
  fi
} >"$root/etc/systemd/system/ecs.service.d/batchgang-image.conf"
