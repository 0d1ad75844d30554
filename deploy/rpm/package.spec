# Either package: deploy/rpm/build defines the laggard_* macros. Each has a user and a unit of its own name.
# The scripts call systemctl themselves, since Debian's rpmbuild lacks systemd's macros.

# The programs are packed as they were built, perhaps for another architecture.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
# Every rpm can read gzip.
%global _binary_payload w6.gzdio
%global _rpmfilename %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm

Name: %{laggard_name}
Version: %{laggard_version}
Release: 1
Summary: %(head -n 1 '%{laggard_text}')
License: Apache-2.0
Requires(pre): shadow-utils
Recommends: ca-certificates
AutoProv: no

%description
%(tail -n +2 '%{laggard_text}')

%install
mkdir -p '%{buildroot}'
cp -a '%{laggard_tree}/.' '%{buildroot}'

%files -f %{laggard_tree}.files

%pre
getent group %{name} >/dev/null || groupadd --system %{name}
getent passwd %{name} >/dev/null ||
  useradd --system --gid %{name} --home-dir /nonexistent --shell /sbin/nologin %{name}

%post
# $1 counts the installed versions. An upgrade leaves a unit that was disabled or stopped as it is.
if [ "$1" -eq 1 ]; then
  systemctl --quiet enable %{name}.service || true
fi
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload || true
  if [ "$1" -eq 1 ]; then
    systemctl start %{name}.service || true
  else
    systemctl try-restart %{name}.service || true
  fi
fi

%preun
if [ "$1" -eq 0 ]; then
  systemctl --quiet disable %{name}.service || true
  if [ -d /run/systemd/system ]; then
    systemctl stop %{name}.service || true
  fi
fi

%postun
if [ "$1" -eq 0 ] && [ -d /run/systemd/system ]; then
  systemctl daemon-reload || true
fi
