# Packs a tree that scripts/release/archives.ts has laid out, and takes its macros from there.

# The binaries are final, and may be for another architecture.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w6.gzdio

Name: volready
Version: %{volready_version}
Release: 1
Summary: Volume preparation and usage for Kubernetes nodes
License: Apache-2.0
# Node's libraries are private, and must not be offered to other packages.
AutoReqProv: no
Requires: glibc >= %{oldest_glibc}, libgcc_s.so.1()(64bit), libstdc++.so.6()(64bit), coreutils, /bin/sh

%description
%{volready_description}.

%install
mkdir -p "%{buildroot}"
cp -a "%{staged_root}/." "%{buildroot}"

%files
%defattr(-, root, root, -)
%dir /etc/volready
%config(noreplace) /etc/volready/config.yaml
/usr/bin/volready
/usr/lib/systemd/system/volready*.service
/usr/lib/volready
/usr/libexec/volready
/usr/share/volready
/usr/share/bash-completion/completions/volready
/usr/share/fish/vendor_completions.d/volready.fish
/usr/share/zsh/site-functions/_volready
%doc /usr/share/man/man1/volready.1.gz
%doc /usr/share/doc/volready

# The guard starts first and stops last, so that the daemon is never attached without it.
%post
if [ "$1" = 1 ]; then
  systemctl --quiet enable volready-guard.service volready.service || :
  if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    for unit in volready-guard volready; do
      systemctl restart $unit || echo "$unit did not start: see journalctl -u $unit" >&2
    done
  fi
fi

%preun
if [ "$1" = 0 ]; then
  if [ -d /run/systemd/system ]; then
    for unit in volready volready-guard; do systemctl stop $unit || :; done
  fi
  systemctl --quiet disable volready.service volready-guard.service || :
fi

%postun
[ ! -d /run/systemd/system ] || systemctl daemon-reload || :
if [ "$1" = 0 ]; then
  rm -rf /run/volready
  # It may hold the only record of an unfinished walk or of a project ID, so it is never emptied here.
  [ ! -d /var/lib/volready ] || find /var/lib/volready -xdev -type d -empty -delete || :
elif [ -d /run/systemd/system ]; then
  # An upgrade, and the old version's files are now gone.
  for unit in volready-guard volready; do
    systemctl try-restart $unit || echo "$unit did not start: see journalctl -u $unit" >&2
  done
fi
