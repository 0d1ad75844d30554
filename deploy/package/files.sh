#!/usr/bin/env bash
# What each package holds, in either format. The builder has set `root` and `bin`.
: "${root:?}" "${bin:?}"

# lay_out NAME TREE UNITS LIBRARIES: copies a package's files into TREE.
# UNITS and LIBRARIES are where the distribution's systemd and dynamic linker look.
lay_out() {
  local name=$1 tree=$2 units=$3 libraries=$4
  install -D -m 755 "$bin/$name" "$tree/usr/bin/$name"
  install -D -m 644 "$root/deploy/systemd/$name.service" "$tree/$units/$name.service"
  install -D -m 644 "$root/LICENSE" "$tree/usr/share/doc/$name/copyright"
  case $name in
    laggard)
      install -D -m 644 "$root/deploy/config/laggard.toml" "$tree/etc/laggard/laggard.toml"
      install -D -m 644 "$root/deploy/package/completions.bash" "$tree/usr/share/bash-completion/completions/laggard"
      install -D -m 644 -t "$tree/usr/share/laggard/systemd" "$root"/deploy/systemd/drop-ins/*.conf
      mkdir "$tree/usr/share/laggard/dashboards"
      cp -r --no-preserve=mode "$root"/dashboards/{alertmanager,grafana,prometheus,provisioning} "$tree/usr/share/laggard/dashboards/"
      cp -r --no-preserve=mode "$root"/{docs,examples} "$tree/usr/share/doc/laggard/"
      ;;
    laggard-agent)
      install -D -m 644 "$root/deploy/config/laggard-agent.env" "$tree/etc/default/laggard-agent"
      install -D -m 644 -t "$tree/usr/lib/laggard" "$bin/libnccl_profiler_laggard.so"
      # /etc/laggard is where agent.env goes.
      mkdir -p "$tree/etc/laggard" "$tree/$libraries"
      # The name that NCCL looks for, given NCCL_PROFILER_PLUGIN=laggard.
      ln -sr "$tree/usr/lib/laggard/libnccl_profiler_laggard.so" "$tree/$libraries/libnccl-profiler-laggard.so"
      ;;
  esac
}
