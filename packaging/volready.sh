#!/bin/sh
# Starts volready on the runtime that came with it, wherever the package was unpacked.
self=$(readlink -f "$0")
prefix=${self%/bin/*}

boolean_is() {
  value=
  read -r value _ 2> /dev/null < "/sys/fs/selinux/booleans/$1"
  [ "$value" = "$2" ]
}

# Node crashes where SELinux denies executable memory. The walk is native code, and loses nothing without the JIT.
flags=
if [ -d /sys/fs/selinux/booleans ] && { boolean_is allow_execmem 0 || boolean_is deny_execmem 1; }; then
  flags='@JITLESS_FLAGS@'
fi

# shellcheck disable=SC2086
exec "$prefix/libexec/volready/bin/node" $flags "$prefix/lib/volready/dist/cli.cjs" "$@"
