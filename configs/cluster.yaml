# A Ray cluster on machines that you can reach with ssh. From the root of a clone:
#
#   RAY_UP_enable_autoscaler_v2=0 ray up -y configs/cluster.yaml
#   ray submit configs/cluster.yaml farm/launch.py -- tune configs/sgemm.toml --time 90s
#
# docs/cluster.md has the rest. Change the addresses and the login.
cluster_name: kernelfarm

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11]

auth:
  ssh_user: farm
  ssh_private_key: ~/.ssh/id_ed25519

# Both are the number of worker_ips: these machines are always there.
min_workers: 1
max_workers: 1

# Specs must be on the head. Ray copies them to the workers too, but the farm does not read them there.
file_mounts:
  ~/configs: configs

# Every node needs the same kernelfarm, with `ray` and `python` on the PATH of a login shell.
setup_commands:
  - python -c 'import farm, ray.dashboard' || { echo 'Install kernelfarm[cluster] on this node.'; false; }

# A Ray that is running is left alone: `ray stop` would end every Ray on the machine.
head_start_ray_commands:
  - pgrep -x raylet || ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - pgrep -x raylet || ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
