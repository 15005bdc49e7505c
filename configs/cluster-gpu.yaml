# A mixed GPU cluster, on which the farm is installed from a wheel that you build. From the root of a clone:
#
#   pip wheel --no-deps --wheel-dir dist .
#   RAY_UP_enable_autoscaler_v2=0 ray up -y configs/cluster-gpu.yaml
#   ray submit configs/cluster-gpu.yaml farm/launch.py -- tune configs/sgemm_cuda.toml
#
# The head needs no GPU: its cores build for the workers. Each node needs Python 3.11 or newer, in the same
# minor version. A worker also needs NVIDIA's driver.
cluster_name: kernelfarm-gpu

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  ssh_user: farm
  ssh_private_key: ~/.ssh/id_ed25519

min_workers: 2
max_workers: 2

file_mounts:
  ~/configs: configs
  ~/wheels: dist

setup_commands:
  - test -d ~/kernelfarm-env || python3 -m venv ~/kernelfarm-env
  - grep -q kernelfarm-env ~/.bashrc || echo 'source ~/kernelfarm-env/bin/activate' >> ~/.bashrc
  - ~/kernelfarm-env/bin/pip install "$(ls ~/wheels/kernelfarm-*.whl | tail -1)[cluster,cuda,postgres]"
  # A rebuilt wheel may have the version number of the one before it.
  - ~/kernelfarm-env/bin/pip install --force-reinstall --no-deps "$(ls ~/wheels/kernelfarm-*.whl | tail -1)"

head_start_ray_commands:
  - pgrep -x raylet || ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml

# Ray finds each worker's GPUs by itself.
worker_start_ray_commands:
  - pgrep -x raylet || ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
