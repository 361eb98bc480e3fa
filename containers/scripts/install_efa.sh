#!/bin/sh
# Usage: install_efa.sh URL SHA256. Installs rdma-core, libfabric and the aws-ofi-nccl plugin.
# shellcheck source-path=SCRIPTDIR
. "$(dirname "$0")/common.sh"

has_command curl || apt_install ca-certificates curl
work=$(mktemp -d)
sh "$SCRIPTS/download.sh" "$1" "$2" "$work/installer.tar.gz"
tar --no-same-owner -xzf "$work/installer.tar.gz" -C "$work"

# The plugin links it, but its package does not say so, and we skip the MPI that would bring it.
apt_install libhwloc15
apt_update # the installer takes its dependencies from apt
# The kernel module and the limits are the host's, and its own check needs a device.
# Without --disable-ngc it takes a CUDA image for an NGC one, and NCCL never finds the plugin.
(
  cd "$work/aws-efa-installer"
  ./efa_installer.sh -y --skip-kmod --skip-limit-conf --no-verify --skip-mpi --disable-ngc
) || fail "the EFA installer failed. Its reason is above; one is a Linux release that it lacks."

rm -rf "$work"
apt_tidy
ldconfig
