# A Ray cluster on AWS. Deploy cluster-stack.yaml first, then run `ray up cluster.yaml` from the root of a checkout.
# docs/aws.md has the commands.
cluster_name: pico-ray
max_workers: 8
idle_timeout_minutes: 10
# `ray up` copies this machine's token to every node, and creates one if there is none.
auth_mode: token

provider:
  type: aws
  region: us-east-1
  # The zone of the file system's mount target.
  availability_zone: us-east-1a
  cache_stopped_nodes: false
  # The stack's group, which opens SSH alone. Reach the dashboard through it, with `ray dashboard`.
  security_group: {GroupName: pico-ray}

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 16, GPU: 0}
    node_config:
      InstanceType: m7i.4xlarge
      IamInstanceProfile: {Name: pico-ray-head}
      # PyPI's torch needs NVIDIA driver 580 or later. One image gives every node the same Python 3.14, as Ray requires.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-26.04/latest/ami-id
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true}}
  cpu_worker:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 32, GPU: 0}
    node_config:
      InstanceType: m7i.8xlarge
      IamInstanceProfile: {Name: pico-ray-worker}
      ImageId: *image
      BlockDeviceMappings: *disk
  gpu_worker:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g6e.12xlarge
      IamInstanceProfile: {Name: pico-ray-worker}
      ImageId: *image
      BlockDeviceMappings: *disk

file_mounts:
  ~/pico-ray-setup/pyproject.toml: ./pyproject.toml
  ~/pico-ray-setup/constraints.txt: ./constraints.txt

# Ray reads ~/.bashrc before each command, and may run a command more than once on a node.
setup_commands:
  # Ubuntu's own updates can hold apt's locks just after boot.
  - >-
    sudo env DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 timeout --foreground 900 sh -c
    'until apt-get update -q && apt-get install -qy nfs-common python3-venv; do sleep 10; done'
  # Ray, and so each job, inherits these. AWS credentials come from the node's instance profile.
  - >-
    grep -q 'venv/bin:.*AWS_REGION' ~/.bashrc ||
    echo 'export PATH=~/venv/bin:$PATH AWS_REGION=us-east-1 AWS_DEFAULT_REGION=us-east-1' >> ~/.bashrc
  # The dependencies alone: each job brings the code, as its working directory.
  - test -x ~/venv/bin/pip || python3 -m venv ~/venv
  - >-
    cd ~/pico-ray-setup &&
    ~/venv/bin/python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" > requirements.txt &&
    ~/venv/bin/pip install -q -c constraints.txt -r requirements.txt boto3
  # The stack's file system, for data and every --out.
  - >-
    ~/venv/bin/python -c "import boto3;
    outputs = boto3.client('cloudformation').describe_stacks(StackName='pico-ray')['Stacks'][0]['Outputs'];
    print(*(output['OutputValue'] for output in outputs if output['OutputKey'] == 'FileSystemHost'))"
    > ~/pico-ray-setup/file-system
  - >-
    mountpoint -q /mnt/shared || (sudo mkdir -p /mnt/shared &&
    sudo mount -t nfs4 -o nfsvers=4.1,rsize=1048576,wsize=1048576,hard,timeo=600,retrans=2,noresvport
    "$(cat ~/pico-ray-setup/file-system):/" /mnt/shared)
  - sudo chown ubuntu:ubuntu /mnt/shared

# Ray's default would install boto3 without the constraints.
head_setup_commands: []
