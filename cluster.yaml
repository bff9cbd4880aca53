# A Ray cluster on AWS: `ray up cluster.yaml`, from the root of a checkout. docs/cluster.md has the steps.
cluster_name: pico-ray
max_workers: 4
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false
  # Ray adds a rule for traffic within the group. Reach the dashboard through SSH, with `ray dashboard`.
  security_group:
    GroupName: pico-ray
    IpPermissions:
      - {IpProtocol: tcp, FromPort: 22, ToPort: 22, IpRanges: [{CidrIp: 0.0.0.0/0}]}

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    node_config:
      InstanceType: m7i.4xlarge
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3}}
    resources: {CPU: 16}
  gpu_worker:
    min_workers: 0
    max_workers: 4
    node_config:
      InstanceType: g6e.12xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
    resources: {CPU: 48, GPU: 4}

file_mounts:
  ~/pico-ray-setup/pyproject.toml: ./pyproject.toml
  ~/pico-ray-setup/constraints.txt: ./constraints.txt
  ~/.ray/auth_token: ~/.ray/auth_token

setup_commands:
  - sudo apt-get update -q && sudo apt-get install -qy nfs-common python3-venv
  # The shared storage, for data and every --out. Put your own EFS file system's id in place of fs-CHANGE-ME.
  - sudo mkdir -p /mnt/shared
  - mountpoint -q /mnt/shared || sudo mount -t nfs4 -o nfsvers=4.1 fs-CHANGE-ME.efs.us-east-1.amazonaws.com:/ /mnt/shared
  - sudo chown ubuntu /mnt/shared
  # The dependencies alone: each job brings the code, as its working directory.
  - test -d ~/venv || (python3 -m venv ~/venv && echo 'export PATH=~/venv/bin:$PATH' >> ~/.bashrc)
  - >-
    cd ~/pico-ray-setup &&
    python3 -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" > requirements.txt &&
    ~/venv/bin/pip install -q -c constraints.txt -r requirements.txt

head_setup_commands:
  - ~/venv/bin/pip install -q boto3==1.43.11
